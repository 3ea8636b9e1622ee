//! Writes what DeepSpeed, `torch.distributed.checkpoint` and Paddle write, at any size.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use super::{Py, Tensor, dict, write_pth};

pub fn sizes(sizes: &[u64]) -> Py {
    Py::List(sizes.iter().map(|&size| Py::Int(size as i64)).collect())
}

/// A DeepSpeed job with one parameter group.
pub struct Zero {
    pub stage: u64,
    pub world: u64,
    /// The model-parallel rank.
    pub slice: u64,
    pub module: Vec<(String, Tensor)>,
    /// More entries of the model files, and of each rank's optimizer state.
    pub in_model: Vec<(&'static str, Py)>,
    pub in_optimizer: Vec<(&'static str, Py)>,
}

impl Zero {
    pub fn new(stage: u64, world: u64, module: Vec<(String, Tensor)>) -> Self {
        Self { stage, world, slice: 0, module, in_model: Vec::new(), in_optimizer: Vec::new() }
    }

    /// `flat` makes a rank's `master`, `exp_avg` or `exp_avg_sq`, of the length given.
    pub fn write(&self, folder: &Path, flat: impl Fn(&str, u64, u64) -> Tensor) {
        std::fs::create_dir_all(folder).unwrap();
        let Self { stage, world, slice, .. } = *self;
        let numels = self.module.iter().map(|(_, tensor)| tensor.shape.iter().product::<u64>());
        let (length, keys) = match stage {
            3 => (numels.map(|numel| numel.div_ceil(world)).sum(), ["fp32_flat_groups", "optimizer_state_dict"]),
            _ => (
                numels.sum::<u64>().div_ceil(2 * world) * 2,
                ["single_partition_of_fp32_groups", "base_optimizer_state"],
            ),
        };
        let saved =
            |tensor: &Tensor| if stage == 3 { Tensor { shape: vec![0], ..tensor.clone() } } else { tensor.clone() };
        let model = [
            ("module", dict(self.module.iter().map(|(name, tensor)| (name, saved(tensor))))),
            ("param_shapes", Py::List(vec![dict(self.module.iter().map(|(name, t)| (name, sizes(&t.shape))))])),
            ("dp_world_size", Py::Int(world as i64)),
        ];
        let model = dict(model.into_iter().chain(self.in_model.clone()));
        for rank in 0..world {
            let name = format!("zero_pp_rank_{rank}_mp_rank_{slice:02}");
            if stage == 3 {
                write_pth(&folder.join(format!("{name}_model_states.pt")), &model);
            } else if rank == 0 {
                write_pth(&folder.join(format!("mp_rank_{slice:02}_model_states.pt")), &model);
            }
            let state = dict(["exp_avg", "exp_avg_sq"].map(|key| (key, flat(key, rank, length))));
            let betas = Py::List(vec![0.9.into(), 0.999.into()]);
            let group = dict([("lr", 1e-4.into()), ("eps", 1e-8.into()), ("betas", betas), ("params", sizes(&[0]))]);
            let optimizer = [
                (keys[0], Py::List(vec![flat("master", rank, length).into()])),
                (keys[1], dict([("state", dict([(0, state)])), ("param_groups", Py::List(vec![group]))])),
                ("partition_count", Py::Int(world as i64)),
            ];
            let root = dict([("optimizer_state_dict", dict(optimizer.into_iter().chain(self.in_optimizer.clone())))]);
            write_pth(&folder.join(format!("{name}_optim_states.pt")), &root);
        }
    }
}

/// A box of a distributed tensor, and the file that holds it.
#[derive(Clone)]
pub struct Chunk {
    pub file: String,
    pub origin: Vec<u64>,
    pub values: Tensor,
}

pub fn write_distributed(folder: &Path, tensors: &[(String, Vec<u64>, Vec<Chunk>)]) {
    let object = |class, fields: Vec<(&str, Py)>| Py::Object(class, Box::new(dict(fields)));
    std::fs::create_dir_all(folder).unwrap();
    let archive = folder.join("chunk");
    let (mut described, mut stored) = (Vec::new(), Vec::new());
    for (name, shape, chunks) in tensors {
        let mut boxes = Vec::new();
        for Chunk { file, origin, values } in chunks {
            write_pth(&archive, &values.clone().into());
            let mut out = File::options().append(true).create(true).open(folder.join(file)).unwrap();
            let offset = out.seek(std::io::SeekFrom::End(0)).unwrap() as i64;
            let length = std::io::copy(&mut File::open(&archive).unwrap(), &mut out).unwrap() as i64;
            let key = vec![("fqn", Py::Text(name.clone())), ("offset", sizes(origin))];
            let place = vec![
                ("relative_path", Py::Text(file.clone())),
                ("offset", Py::Int(offset)),
                ("length", Py::Int(length)),
            ];
            stored.push((
                object("torch.distributed.checkpoint.metadata\nMetadataIndex", key),
                object("torch.distributed.checkpoint.filesystem\n_StorageInfo", place),
            ));
            let fields = vec![("offsets", sizes(origin)), ("sizes", sizes(&values.shape))];
            boxes.push(object("torch.distributed.checkpoint.metadata\nChunkStorageMetadata", fields));
        }
        let fields = vec![("size", sizes(shape)), ("chunks", Py::List(boxes))];
        described.push((name, object("torch.distributed.checkpoint.metadata\nTensorStorageMetadata", fields)));
    }
    std::fs::remove_file(archive).unwrap();
    let fields = vec![("state_dict_metadata", dict(described)), ("storage_data", Py::Pairs(stored))];
    let metadata = object("torch.distributed.checkpoint.metadata\nMetadata", fields);
    std::fs::write(folder.join(".metadata"), metadata.dumps()).unwrap();
}

/// A dict of float32 NumPy arrays. Protocol 2 spells their bytes as text.
pub fn write_pdparams(path: &Path, protocol: u8, tensors: &[(String, Tensor)]) {
    let bare = |object: Py| {
        let pickle = object.dumps();
        pickle[2..pickle.len() - 1].to_vec()
    };
    let counted = |opcode: u8, bytes: &[u8]| [&[opcode], &(bytes.len() as u32).to_le_bytes()[..], bytes].concat();
    let mut out = BufWriter::new(File::create(path).unwrap());
    out.write_all(&[0x80, protocol, b'}']).unwrap();
    for (name, tensor) in tensors {
        let mut bytes = Vec::new();
        tensor.write(&mut bytes);
        let data = match protocol {
            2 => {
                let text: String = bytes.into_iter().map(char::from).collect();
                [b"c_codecs\nencode\n", &counted(b'X', text.as_bytes())[..], &counted(b'X', b"latin1"), b"\x86R"]
                    .concat()
            }
            _ => counted(b'B', &bytes),
        };
        let parts: [&[u8]; 6] = [
            &counted(b'X', name.as_bytes()),
            b"cnumpy.core.multiarray\n_reconstruct\n)R(K\x01",
            &bare(sizes(&tensor.shape)),
            b"cnumpy\ndtype\nX\x02\0\0\0f4\x85R\x89",
            &data,
            b"tbs",
        ];
        parts.iter().for_each(|part| out.write_all(part).unwrap());
    }
    out.write_all(b".").and_then(|()| out.flush()).unwrap();
}
