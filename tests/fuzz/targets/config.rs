//! The shell, Python, YAML, TOML and JSON config readers, and the recipe that is made of what they find.
//! The first byte chooses the syntax.

#![no_main]

mod scratch;

use ckpt_audit_recipe::Given;

const NAMES: [&str; 6] = ["0.sh", "1.py", "2.yaml", "3.toml", "4.json", "5"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, text)) = input.split_first() else { return };
    let path = scratch::write(NAMES[usize::from(*choice) % NAMES.len()], text);
    if let Ok(given) = Given::read(&[path], &[]) {
        assert!(given.recipe_for(&[]).training);
        assert!(given.other_recipes_for(&[]).iter().all(|recipe| recipe.training));
    }
});
