//! `audit plugins new`.

use ckpt_audit_engine::NewPlugin;

pub fn next_steps(NewPlugin { folder, library }: &NewPlugin) -> String {
    format!(
        "Wrote {folder}, with a working rule in src/lib.rs. To try it:\n\n  \
         cd {folder}\n  cargo test\n  cargo build --release\n  audit CHECKPOINT --plugin {library}\n"
    )
}
