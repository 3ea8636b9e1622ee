//! NumPy, Paddle, TorchScript and the quantized layouts, and the formats that are only named.

use std::fs;

use ckpt_audit_formats::{ElementReader, open};
use ckpt_audit_sdk::Dtype;

use crate::harness::{Scratch, audit, sample};
use crate::stacks::{bytes_of, stack};
use crate::support::stacks::write_pdparams;
use crate::support::{Py, Tensor, dict, tensor, weight};

fn single(name: &str) -> String {
    stack(&format!("single/{name}"))
}

fn npy(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

#[test]
fn arrays_have_the_values_that_numpy_saved() {
    let saved = open(&sample(&stack("single.safetensors")));
    for (file, name, want) in [
        ("fortran.npy", "tensor", "matrix"),
        ("objects.npy", "fc/kernel", "matrix"),
        ("weights.npz", "fc/kernel", "matrix"),
        ("model_state.pdparams", "fc.weight", "large"),
        ("model_state.pdparams", "head.weight", "matrix"),
        ("nested.pdparams", "model/fc.weight", "large"),
        ("embedded.pkl", "fc.weight", "large"),
    ] {
        let (read, want) = (open(&sample(&single(file))), saved.tensors.iter().find(|t| t.name == want).unwrap());
        let got = read.tensors.iter().find(|tensor| tensor.name == name).expect(file);
        assert_eq!((&got.shape, bytes_of(&read, got)), (&want.shape, bytes_of(&saved, want)), "{file}");
        audit(&format!("@{}", single(file))).finds(&[]);
    }
    audit(&format!("@{}", single("weights.npz"))).says("raw has the NumPy dtype |V2").spares("names has");
}

#[test]
fn a_numpy_file_is_truncated_wherever_it_is_cut() {
    for file in ["fortran.npy", "objects.npy", "weights.npz", "model_state.pdparams"] {
        let (scratch, bytes) = (Scratch::new(), fs::read(sample(&single(file))).unwrap());
        for kept in [3, 9, 60, bytes.len() / 2, bytes.len() - 1] {
            scratch.write(file, &bytes[..kept]).json(file).finds(&["error integrity/truncated"]);
        }
    }
}

#[test]
fn numpy_headers_are_read_as_other_writers_spell_them_and_are_not_trusted() {
    let scratch = Scratch::new();
    let run = |header: &str, data: &[u8]| scratch.write("a.npy", npy(header, data)).json("a.npy");
    let nan = [1f32, f32::NAN].map(f32::to_le_bytes).concat();
    run(r#"{"shape":(2L,),"fortran_order":False,"descr":"<f4"}"#, &nan)
        .finds(&["error nan-scan/non-finite"])
        .says("at [1]");
    let shaped = |shape: &str| format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}");
    run(&shaped("(1,)"), &nan).finds(&[]).says("4 bytes that follow");
    run(&shaped("(1000000000, 1000000000)"), &nan).finds(&["error integrity/truncated"]);
    run(&shaped("(10000000000, 10000000000)"), &nan).finds(&["error integrity/malformed"]);
    run(&shaped("(-1,)"), &nan).finds(&["error integrity/malformed"]);
    let objects = "{'descr': '|O', 'fortran_order': False, 'shape': ()}";
    run(objects, b"\x80\x02cos\nsystem\nX\x02\0\0\0id\x85R.").says("integrity/unsafe-pickle").says("os.system");
}

#[test]
fn arrays_beside_a_model_are_data_unless_they_are_named_as_weights() {
    let (scratch, header) = (Scratch::new(), "{'descr': '<f4', 'fortran_order': False, 'shape': ()}");
    let nan = npy(header, &f32::NAN.to_le_bytes());
    scratch.write("alone/scores.npy", &nan).json("alone").finds(&["error nan-scan/non-finite"]);
    scratch.copy("tiny-llama", "run").write("run/scores.npy", &nan).json("run").finds(&[]).says("taken for data");
    scratch.write("run/head_weights.npy", &nan).json("run").finds(&["error nan-scan/non-finite"]);
}

#[test]
fn large_arrays_of_a_pickle_stay_on_disk_and_any_range_of_them_reads() {
    let (scratch, mut values) = (Scratch::new(), weight(&[60_000]));
    values.pattern[43_210] = f32::INFINITY;
    let mut want = Vec::new();
    values.write(&mut want);
    for protocol in [2, 4] {
        let path = scratch.path("a.pdparams");
        write_pdparams(&path, protocol, &[("w".to_owned(), values.clone()), ("b".to_owned(), weight(&[2000]))]);
        scratch.json("a.pdparams").finds(&["error nan-scan/non-finite"]).says("in w, at [43210]");
        let file = open(&path);
        assert!(!file.blobs.iter().any(|blob| matches!(blob.encoding, ckpt_audit_formats::Encoding::Memory(_))));
        let mut reader = ElementReader::new(&file, &file.tensors[0]).unwrap();
        for (first, count) in [(59_999, 1), (0, 60_000), (31_000, 17_000), (7, 3)] {
            let mut bytes = vec![0; count * 4];
            reader.read(first as u64, &mut bytes).unwrap();
            assert!(bytes == want[first * 4..][..count * 4], "protocol {protocol}, from {first}");
        }
    }
}

#[test]
fn text_that_spells_no_bytes_is_malformed() {
    let scratch = Scratch::new();
    write_pdparams(&scratch.path("a.pdparams"), 2, &[("w".to_owned(), weight(&[2000]))]);
    let mut bytes = fs::read(scratch.path("a.pdparams")).unwrap();
    bytes[5000] = 0xe4;
    scratch.write("a.pdparams", bytes).json("a.pdparams").finds(&["error integrity/malformed"]);
}

#[test]
fn paddle_state_is_linked_through_its_internal_names() {
    let files = format!("@{} @{}", single("model_state.pdparams"), single("optimizer.pdopt"));
    audit(&files).finds(&["error optimizer-state/second-moment-lost"]).says("of head.weight");
    let scratch = Scratch::new();
    for (from, to) in
        [("model_state.pdparams", "9.pdparams"), ("optimizer.pdopt", "9.pdopt"), ("nested.pdparams", "8.pdparams")]
    {
        fs::copy(sample(&single(from)), scratch.path(&format!("run/{to}"))).unwrap();
    }
    assert_eq!(scratch.json("run").says("of head.weight").list("checkpoints").len(), 2);
}

#[test]
fn scripted_modules_have_the_names_of_a_state_dict() {
    let module = |entries: Vec<(&str, Py)>| Py::Object("__torch__.net\nNet", dict(entries).into());
    let inner = module(vec![("weight", weight(&[2, 2]).into()), ("training", Py::Raw(vec![0x88]))]);
    let scratch = Scratch::new();
    scratch.pth("a.pt", &module(vec![("layers", module(vec![("0", inner)]))]));
    assert_eq!(scratch.json("inspect a.pt").list("tensors")[0]["name"], "layers.0.weight");
}

#[test]
fn the_scales_of_pytorchs_quantized_tensors_are_scanned() {
    let file = format!("@{}", single("quantized.pth"));
    audit(&file).finds(&["error nan-scan/non-finite"]).says("in channel/scale").says("quantize again");
    let listed = audit(&format!("inspect {file}")).list("tensors");
    assert_eq!(listed.iter().find(|row| row["name"] == "tensor/scale").unwrap()["max"], 0.25);
    assert_eq!(listed.iter().find(|row| row["name"] == "sparse/values").unwrap()["role"], "weight");
}

#[test]
fn quantized_layouts_have_their_roles() {
    let (codes, floats) = (tensor(&[4, 2], &[3.0]).to(Dtype::U8), weight(&[4, 2]));
    let tensors = [
        ("gptq.qweight", &codes, "packed-bits"),
        ("gptq.qzeros", &codes, "packed-bits"),
        ("gptq.scales", &floats, "quantization-scale"),
        ("gptq.bias", &floats, "weight"),
        ("int8.weight", &codes, "packed-bits"),
        ("int8.SCB", &floats, "quantization-scale"),
        ("fp8.weight_scale_inv", &floats, "quantization-scale"),
        ("nvfp4.weight_packed", &codes, "packed-bits"),
        ("nvfp4.weight_global_scale", &floats, "quantization-scale"),
        ("nvfp4.weight_scale_2", &floats, "quantization-scale"),
        ("mxfp4.down_proj_blocks", &codes, "packed-bits"),
        ("mxfp4.down_proj_scales", &codes, "quantization-scale"),
        ("hqq.W_q", &floats, "packed-bits"),
        ("hqq.zero", &floats, "quantization-scale"),
        ("quanto.weight._data", &codes, "packed-bits"),
        ("quanto.weight._scale", &floats, "quantization-scale"),
        ("torchao._weight_qdata", &codes, "packed-bits"),
        ("torchao._weight_scale", &floats, "quantization-scale"),
        ("norm.scale", &floats, "weight"),
    ];
    let scratch = Scratch::new();
    scratch.safetensors("a.safetensors", &tensors.map(|(name, values, _)| (name, values.clone())));
    let listed = scratch.json("inspect a.safetensors").list("tensors");
    for (name, _, role) in tensors {
        assert_eq!(listed.iter().find(|row| row["name"] == name).unwrap()["role"], role, "{name}");
    }
}

#[test]
fn codes_that_spell_nan_are_known_by_a_state_in_another_shard() {
    let scratch = Scratch::new();
    let state = [("fc.weight.quant_state.bitsandbytes__nf4", tensor(&[9], &[1.0]).to(Dtype::U8))];
    scratch
        .safetensors("q/a-00001-of-00002.safetensors", &[("fc.weight", tensor(&[8, 1], &[f32::NAN]).to(Dtype::BF16))]);
    scratch.safetensors("q/a-00002-of-00002.safetensors", &state).json("q").finds(&[]);
}

#[test]
fn tensor_subclasses_are_listed_by_what_they_wrap() {
    let wrapper = |entries: Vec<(&str, Tensor)>| {
        let call = b"ctorch._tensor\n_rebuild_from_type_v2\n(ctorch._utils\n_rebuild_wrapper_subclass\nN)";
        // The opcodes before and after the state, as items of one list.
        Py::List(vec![Py::Raw(call.to_vec()), dict(entries), Py::Raw(b"tR".to_vec())])
    };
    let parts = vec![("qdata", tensor(&[4], &[3.0]).to(Dtype::U8)), ("scale", tensor(&[1], &[f32::NAN]))];
    let scratch = Scratch::new();
    scratch.pth("a.pt", &dict([("a", wrapper(parts)), ("b", wrapper(vec![("_local_tensor", weight(&[2]))]))]));
    let names: Vec<_> = scratch.json("inspect a.pt").list("tensors").iter().map(|row| row["name"].clone()).collect();
    assert_eq!(names, ["a/0/qdata", "a/0/scale", "b/0"]);
    scratch.json("a.pt").finds(&["error nan-scan/non-finite"]).says("quantize again");
}

#[test]
fn other_formats_are_named_by_their_content_whatever_they_are_called() {
    let heads: [(&[u8], &str); 6] = [
        (b"tjgg\x03\0\0\0", "GGML"),
        (b"\x08\x09\x12\x07pytorch\x1a\x03", "ONNX"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b"\x81\xa6params\x82", "Flax msgpack"),
        (b"\x06\0\0\0\x10\0TransformerSpec\0", "CTranslate2"),
    ];
    for (head, format) in heads {
        let (scratch, bytes) = (Scratch::new(), [head, &[0; 64]].concat());
        scratch.write("a.pth", &bytes).run("a.pth").fails(format);
        scratch.copy("tiny-llama", "run").write("run/weights", &bytes).run("run").fails(format);
    }
    let scratch = Scratch::new();
    scratch.copy("tiny-llama", "run").pth("run/latest.bak", &dict([("w", weight(&[2]))]));
    scratch.json("run").finds(&[]).says("latest.bak");
    scratch.write("run/tf/a.data-00000-of-00001", [7; 64]).run("run").fails("TensorFlow checkpoint");
}
