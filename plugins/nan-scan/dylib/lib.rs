ckpt_audit_sdk::export_plugin!(ckpt_audit_nan_scan::NanScan);
