ckpt_audit_sdk::export_plugin!(ckpt_audit_label_mask::LabelMask);
