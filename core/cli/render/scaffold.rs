//! `audit plugins new`.

use ckpt_audit_engine::NewPlugin;

pub fn next_steps(NewPlugin { folder, source, steps, library }: &NewPlugin) -> String {
    let steps = steps.join("\n  ");
    format!(
        "Wrote {folder}, with a working rule in {source}. To try it:\n\n  \
         cd {folder}\n  {steps}\n  audit CHECKPOINT --plugin {library}\n"
    )
}
