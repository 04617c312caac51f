//! Each packing, written here from its description and read back.

use super::*;

fn nibble(output: usize, input: usize) -> u8 {
    ((output * 7 + input * 3 + input / 5) % 16) as u8
}

/// Row-major bytes of two nibbles each, the lower first.
fn packed([rows, columns]: [usize; 2], nibble: impl Fn(usize, usize) -> u8) -> Vec<u8> {
    let all = Vec::from_iter((0..rows * columns).map(|at| nibble(at / columns, at % columns)));
    all.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect()
}

/// Checks every row of `matrix`, whose odd outputs it takes, against `weight(output, input)`.
#[track_caller]
fn assert_reads(tensors: &[Stored], matrix: ir::Matrix, weight: impl Fn(usize, usize) -> f64) {
    let experts = tensors[0].0.starts_with("stack").then_some(2);
    let part = Part { experts, transposed: true, outputs: 16, first: 1, run: 1, stride: 2 };
    let (dir, matrix) = (single(tensors), ir::Matrix { part: Some(part), ..matrix });
    let weights = Weights::open(dir.path()).unwrap();
    let found = weights.matrix(&matrix, 0, 1).unwrap();
    for row in 0..8 {
        let wanted = Vec::from_iter((0..64).map(|input| weight(2 * row + 1, input)));
        assert_eq!(found.numbers(row), wanted, "row {row}");
    }
    weights.check_all_read(&[]).unwrap();
}

#[test]
fn awq_has_its_own_order_of_outputs_and_zero_points() {
    let output = |at: usize| at / 8 * 8 + [0, 2, 4, 6, 1, 3, 5, 7][at % 8];
    let words = |name, rows, shift| -> Stored {
        let bytes = packed([rows, 16], |row, at| nibble(output(at) + shift, row));
        (name, Dtype::I32, vec![rows, 2], bytes)
    };
    let mut tensors = [
        words("m.qweight", 64, 0),
        words("m.qzeros", 2, 5),
        tensor("m.scales", Dtype::F16, &[2, 16]),
    ];
    let matrix = stored("m.weight", [8, 64], ir::Stored::awq(32));
    assert_reads(&tensors, matrix.clone(), |output, input| {
        let steps = f64::from(nibble(output, input)) - f64::from(nibble(output + 5, input / 32));
        steps * f64::from(values(32)[input / 32 * 16 + output])
    });
    tensors[2] = ("m.scales", Dtype::F32, vec![2, 16], 0.1f32.to_le_bytes().repeat(32));
    let (dir, matrix) = (single(&tensors), ir::Matrix { rows: 16, ..matrix });
    assert_fails(
        Weights::open(dir.path()).unwrap().matrix(&matrix, 0, 0),
        "m.scales holds a scale",
    );
}

#[test]
fn packed_words_are_offset_by_eight() {
    let mut tensors = [
        ("m.weight_packed", Dtype::I32, vec![16, 8], packed([16, 64], nibble)),
        ("m.weight_shape", Dtype::I64, vec![2], [16i64, 64].map(i64::to_le_bytes).concat()),
        tensor("m.weight_scale", Dtype::BF16, &[16, 2]),
    ];
    let matrix = stored("m.weight", [8, 64], ir::Stored::int4(32, Element::Bf16));
    assert_reads(&tensors, matrix.clone(), |output, input| {
        (f64::from(nibble(output, input)) - 8.0) * f64::from(values(32)[output * 2 + input / 32])
    });
    tensors[2] = ("m.weight_scale", Dtype::F16, vec![16, 2], [1, 0x3c].repeat(32));
    let (dir, matrix) = (single(&tensors), ir::Matrix { rows: 16, ..matrix });
    let weights = Weights::open(dir.path()).unwrap();
    assert_fails(weights.matrix(&matrix, 0, 0), "write `scales = f32`");
    let coarser = stored("m.weight", [16, 64], ir::Stored::int4(64, Element::F32));
    assert_fails(weights.matrix(&coarser, 0, 0), "m.weight_scale has the shape [16, 2]");
    assert_fails(weights.floats("m.weight", 16, 64), "holds it quantised");
}

#[test]
fn mxfp4_blocks_are_never_transposed() {
    let powers = Vec::from_iter((0..64).map(|at| 120 + at % 11));
    let mut tensors = [
        ("stack_blocks", Dtype::U8, vec![2, 16, 2, 16], packed([32, 64], nibble)),
        ("stack_scales", Dtype::U8, vec![2, 16, 2], powers.clone()),
    ];
    let matrix = stored("stack", [8, 64], ir::Stored::MXFP4);
    assert_reads(&tensors, matrix.clone(), |output, input| {
        let code = usize::from(nibble(16 + output, input));
        let value = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8] * [1.0, -1.0][code / 8];
        value * 2f64.powi(i32::from(powers[(16 + output) * 2 + input / 32]) - 127)
    });
    tensors[1].3[3] = 255;
    let (dir, part) = (single(&tensors), Some(Part { experts: Some(2), ..Part::whole(16) }));
    let weights = Weights::open(dir.path()).unwrap();
    assert_fails(weights.matrix(&ir::Matrix { part, ..matrix }, 0, 0), "not finite");
}

#[test]
fn fp8_scales_may_be_one_for_each_row_or_each_expert() {
    let byte = |at: usize| (at % 101) as u8;
    let codes = || ("stack", Dtype::F8_E4M3, vec![2, 64, 16], (0..2048).map(byte).collect());
    let value = |output, input| Element::E4m3.number(&[byte(1024 + input * 16 + output)]);
    let matrix = |rows| stored("stack", [8, 64], ir::Stored::fp8([rows, ir::Scales::WHOLE]));
    let by_row = [codes(), tensor("stack_scale", Dtype::BF16, &[2, 16, 1])];
    assert_reads(&by_row, matrix(1), |output, input| {
        value(output, input) * f64::from(values(32)[16 + output])
    });
    let by_expert = [codes(), tensor("stack_scale_inv", Dtype::F32, &[2])];
    assert_reads(&by_expert, matrix(ir::Scales::WHOLE), |output, input| {
        value(output, input) * f64::from(values(2)[1])
    });
}
