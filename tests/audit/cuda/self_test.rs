//! A wrong kernel never gives a result.

use crate::harness::Scratch;

#[test]
fn the_thorough_check_passes_and_names_what_does_not() {
    let scratch = Scratch::new();
    let ran = scratch.with_driver("self-test", &[]);
    assert_eq!((ran.code, ran.stderr.as_str()), (0, ""));
    assert!(ran.list("kernels").contains(&"product_bfloat16_tn".into()));
    scratch
        .with_driver("self-test", &[("BREAK", "add_slices"), ("CAPABILITY", "70")])
        .fails("add_slices on 1 x (5 x 777 float16 times 777 x 131 float16), at offset 0, to ");
    scratch.with_driver("self-test", &[("DEVICES", "0")]).fails("the driver shows no GPU");
    scratch.run("self-test --device cpu").fails("use --device cuda");
}

#[test]
fn any_one_kernel_that_is_wrong_is_caught_before_its_first_use() {
    let (scratch, line) = (Scratch::new(), "replay @captured-norm --device cuda");
    // This step has nothing to compute, so all that runs is the self-tests and the scan.
    assert_eq!(scratch.with_driver(line, &[]).code, 1);
    let counts = scratch.driver_counts();
    let kernels: Vec<_> = counts.as_object().unwrap().keys().filter_map(|key| key.strip_prefix("kernel ")).collect();
    assert_eq!(kernels.len() as u64, scratch.driver_count("cuModuleGetFunction"));
    for kernel in kernels {
        let ran = scratch.with_driver(line, &[("BREAK", kernel)]);
        ran.spares("loss_after").fails("failed its self-test");
        ran.fails(kernel);
    }
}
