//! What `paddle.save` means by the NumPy arrays in its pickle.

use ckpt_audit_sdk::{Dtype, Role};

use crate::{Checkpoint, Format};

pub(crate) fn reinterpret(checkpoint: &mut Checkpoint) {
    // Only a model's state dict has this key. Otherwise the content is any pickle of arrays, and the name must tell.
    let is_paddle = checkpoint.metadata.has("StructuredToParameterName@@")
        || checkpoint.path.extension().is_some_and(|extension| extension == "pdparams" || extension == "pdopt");
    for tensor in checkpoint.tensors.iter_mut().filter(|_| is_paddle && checkpoint.format == Format::Pickle) {
        // NumPy has no bfloat16.
        if tensor.dtype == Dtype::U16 {
            tensor.dtype = Dtype::BF16;
        }
        let roles = [
            ("_moment1_", Role::FirstMoment),
            ("_moment2_", Role::SecondMoment),
            ("_pow_acc_", Role::Other),
            ("._mean", Role::Buffer),
            ("._variance", Role::Buffer),
        ];
        tensor.role = roles.iter().find(|(mark, _)| tensor.name.contains(mark)).map(|(_, role)| *role);
    }
}
