ckpt_audit_sdk::export_plugin!(ckpt_audit_lora_scale::LoraScale);
