ckpt_audit_sdk::export_plugin!(ckpt_audit_dtype_mismatch::DtypeMismatch);
