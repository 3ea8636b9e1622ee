//! GGUF. The sample has a tensor of each type of block with a float16 scale.

use std::fs;

use ckpt_audit_formats::Encoding;

use crate::harness::{Scratch, sample};
use crate::stacks::{bytes_of, stack};

fn bytes() -> Vec<u8> {
    fs::read(sample(&stack("model.gguf"))).unwrap()
}

/// Where in the file a tensor's first element is.
fn start_of(name: &str) -> usize {
    let file = ckpt_audit_formats::open(&sample(&stack("model.gguf")));
    let tensor = file.tensors.iter().find(|tensor| tensor.name == name).unwrap();
    let view = tensor.view.as_ref().unwrap();
    let Encoding::Plain { start } = file.blobs[view.blob].encoding else { unreachable!() };
    start as usize + view.offset as usize * tensor.dtype.size()
}

#[test]
fn its_scales_are_those_that_llama_cpp_dequantizes_by() {
    let [file, wanted] = ["model.gguf", "gguf.safetensors"].map(|name| ckpt_audit_formats::open(&sample(&stack(name))));
    assert_eq!((wanted.tensors.len(), file.tensors.len()), (27, 47));
    for want in &wanted.tensors {
        let found = file.tensors.iter().find(|it| it.name == want.name).expect(&want.name);
        assert_eq!((&found.shape, bytes_of(&file, found)), (&want.shape, bytes_of(&wanted, want)), "{}", want.name);
    }
    assert_eq!(file.metadata.get("tokenizer.ggml.tokens").get("length").as_u64(), Some(1025));
}

#[test]
fn a_scale_that_is_not_finite_is_found_and_codes_that_spell_nan_are_not() {
    let with = |at: usize, word: [u8; 2]| {
        let (scratch, mut bytes) = (Scratch::new(), bytes());
        bytes[at..at + 2].copy_from_slice(&word);
        scratch.write("a.gguf", bytes).json("a.gguf")
    };
    let q6_k = start_of("blk.9.ffn_up.weight/scale");
    with(q6_k + 3 * 210, [0, 0x7c]).finds(&["error nan-scan/non-finite"]).says("blk.9.ffn_up.weight/scale, at [1, 1]");
    with(start_of("blk.7.ffn_up.weight/min"), [0, 0x7e]).finds(&["error nan-scan/non-finite"]).says("quantize again");
    with(q6_k - 2, [0xff, 0xff]).finds(&[]);
}

#[test]
fn a_cut_or_half_filled_file_never_passes() {
    let (scratch, bytes) = (Scratch::new(), bytes());
    for end in [4, 20, 5000, start_of("output_norm.weight") - 40, bytes.len() - 40] {
        scratch.write("a.gguf", &bytes[..end]).json("a.gguf").finds(&["error integrity/truncated"]);
    }
    let mut holed = bytes.clone();
    holed[start_of("blk.17.ffn_up.weight") + 100..].fill(0);
    scratch.write("a.gguf", holed).json("a.gguf").finds(&["error integrity/zeroed"]);
    scratch.write("a.gguf", "version https://git-lfs.github.com/spec/v1\n").json("a.gguf").says("Git LFS");
}

#[test]
fn an_unknown_type_or_version_is_refused_by_name() {
    let (scratch, mut bytes) = (Scratch::new(), bytes());
    let name = b"output_norm.weight";
    let kind = bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len() + 4 + 8;
    bytes[kind] = 99;
    scratch.write("a.gguf", &bytes).run("a.gguf").fails("ggml type 99");
    bytes[4] = 1;
    scratch.write("a.gguf", &bytes).run("a.gguf").fails("version 1");
}

#[test]
fn it_is_checked_apart_from_the_model_beside_it_and_with_its_own_shards() {
    let scratch = Scratch::new();
    let ran = scratch.copy("tiny-llama", "m").write("m/model.gguf", bytes()).json("m");
    assert_eq!(ran.finds(&[]).list("checkpoints").len(), 2);
    fs::remove_file(scratch.path("m/model.safetensors")).unwrap();
    scratch.json("m").finds(&[]);
    scratch.write("s/model-00001-of-00002.gguf", bytes()).json("s").finds(&["error integrity/missing-shard"]);
    scratch.write("s/model-00002-of-00002.gguf", bytes()).json("s").finds(&[]);
}
