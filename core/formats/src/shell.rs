//! Words of the commands that reports suggest.

use std::ffi::OsStr;

/// `word` as a POSIX shell must be given it. A plain word stays as it is.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    shlex::Quoter::new().allow_nul(true).quote(&word).expect("only NUL is ever refused").into_owned()
}

#[cfg(test)]
mod tests {
    use super::quote;

    #[test]
    fn a_shell_reads_back_the_word() {
        assert_eq!(quote("runs/v1.2/checkpoint-500"), "runs/v1.2/checkpoint-500");
        for word in ["", "my run", "it's", "$(id)", "`id`", "a;b", "*", "~", "a\\b", "a\nb", "\"", "!x", "模型"] {
            let script = format!("printf '[%s]' {}", quote(word));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("[{word}]"));
        }
    }
}
