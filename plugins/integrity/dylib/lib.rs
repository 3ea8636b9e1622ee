ckpt_audit_sdk::export_plugin!(ckpt_audit_integrity::Integrity);
