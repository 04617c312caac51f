use std::fs;
use std::path::Path;

use half::{bf16, f16};
use plimsoll_ir::{self as ir, Element, Encoding, Part};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;

use crate::unread::matches;
use crate::weights::{INDEX, SINGLE};
use crate::{CONFIG, Matrix, Result, TOOL_TEMPLATE, Weights};

mod quantised;

type Stored = (&'static str, Dtype, Vec<usize>, Vec<u8>);

/// Eighths, which every format holds exactly.
fn values(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index % 61) as f32 / 8.0 - 3.0).collect()
}

fn tensor(name: &'static str, dtype: Dtype, shape: &[usize]) -> Stored {
    let encode = |value: f32| match dtype {
        Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        Dtype::F32 => value.to_le_bytes().to_vec(),
        _ => vec![7],
    };
    let bytes = values(shape.iter().product()).into_iter().flat_map(encode).collect();
    (name, dtype, shape.to_vec(), bytes)
}

fn write(path: &Path, tensors: &[Stored]) {
    let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
        (*name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

fn single(tensors: &[Stored]) -> TempDir {
    let dir = TempDir::new().unwrap();
    write(&dir.path().join(SINGLE), tensors);
    dir
}

fn sharded(tensors: &[Stored]) -> TempDir {
    let (dir, mut map) = (TempDir::new().unwrap(), json!({}));
    for tensor in tensors {
        let file = format!("{}.safetensors", tensor.0);
        write(&dir.path().join(&file), std::slice::from_ref(tensor));
        map[tensor.0] = json!(file);
    }
    fs::write(dir.path().join(INDEX), json!({ "weight_map": map }).to_string()).unwrap();
    dir
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

fn stored(name: &str, shape: [u64; 2], stored: ir::Stored) -> ir::Matrix {
    ir::Matrix::whole(name, shape, stored.encoding).stored_as(stored)
}

impl Weights {
    fn floats(&self, name: &str, rows: u64, columns: u64) -> Result<Matrix<'_>> {
        self.matrix(&ir::Matrix::whole(name, [rows, columns], Encoding::plain(Element::F32)), 0, 0)
    }

    fn fp8_matrix(&self, name: &str, rows: u64, columns: u64) -> Result<Matrix<'_>> {
        self.matrix(&stored(name, [rows, columns], ir::Stored::BLOCK_FP8), 0, 0)
    }

    fn plain_vector(&self, name: &str, length: u64) -> Result<Vec<f32>> {
        self.vector(&ir::Vector::whole(name, length), 0, 0)
    }
}

#[test]
fn a_part_is_read_from_its_experts_outputs_whichever_way_they_are_stored() {
    let dir = single(&[
        tensor("1.plain", Dtype::F16, &[3, 10, 35]),
        tensor("1.turned", Dtype::BF16, &[3, 35, 10]),
        tensor("bias", Dtype::F32, &[3, 5, 1, 2]),
    ]);
    let (weights, all) = (Weights::open(dir.path()).unwrap(), values(1050));
    let part =
        Part { experts: Some(3), transposed: false, outputs: 10, first: 3, run: 2, stride: 5 };
    let matrix = |name, part| {
        let whole = ir::Matrix::whole(name, [4, 35], Encoding::plain(Element::F32));
        ir::Matrix { part: Some(part), ..whole }
    };
    let plain = weights.matrix(&matrix("{layer}.plain", part), 1, 2).unwrap();
    let turned = matrix("{layer}.turned", Part { transposed: true, ..part });
    let turned = weights.matrix(&turned, 1, 2).unwrap();
    let bias = ir::Vector { name: "bias".into(), length: 4, part: Some(part), offset: 1.0 };
    let biases = weights.vector(&bias, 1, 2).unwrap();
    for (row, output) in [3, 4, 8, 9].into_iter().enumerate() {
        let at = |index: &dyn Fn(usize) -> usize| {
            Vec::from_iter((0..35).map(|input| f64::from(all[700 + index(input)])))
        };
        assert_eq!(plain.numbers(row), at(&|input| output * 35 + input));
        assert_eq!(turned.numbers(row), at(&|input| input * 10 + output));
        assert_eq!(biases[row], all[20 + output] + 1.0);
    }
    assert_fails(weights.vector(&bias, 1, 3), "that the tensor bias cannot have");
    assert_fails(
        weights.matrix(&matrix("1.plain", Part { first: 4, ..part }), 1, 0),
        "cannot have",
    );
    assert_fails(weights.plain_vector("bias", 29), "[3, 5, 1, 2], but the spec needs [29]");
}

fn three_formats() -> [Stored; 3] {
    [("a", Dtype::BF16), ("b", Dtype::F16), ("c", Dtype::F32)]
        .map(|(name, dtype)| tensor(name, dtype, &[17, 783]))
}

#[test]
fn every_format_reads_alike_single_or_sharded_and_after_release() {
    let expected = &values(17 * 783)[16 * 783..];
    for dir in [single(&three_formats()), sharded(&three_formats())] {
        let weights = Weights::open(dir.path()).unwrap();
        for name in ["a", "b", "c"] {
            let matrix = weights.floats(name, 17, 783).unwrap();
            let (mut wide, mut narrow) = ([0.0; 783], [0; 783]);
            matrix.read_f32(16, &mut wide);
            matrix.release(1..99);
            matrix.read_bf16(16, &mut narrow);
            assert_eq!(wide, expected);
            assert_eq!(narrow.map(|bits| bf16::from_bits(bits).to_f32()), expected);
            assert_eq!(matrix.bf16_bytes(0).is_some(), name == "a");
        }
    }
}

#[test]
fn fp8_comes_with_one_scale_for_each_started_block() {
    let dir = single(&[
        tensor("w", Dtype::F8_E4M3, &[129, 17]),
        tensor("w_scale_inv", Dtype::F32, &[2, 1]),
    ]);
    let weights = Weights::open(dir.path()).unwrap();
    let matrix = weights.fp8_matrix("w", 129, 17).unwrap();
    let row = matrix.coded(128).unwrap();
    assert_eq!((row.codes, row.scales), (vec![7; 17], vec![values(2)[1]]));
    assert_fails(
        weights.floats("w", 129, 17),
        "w as floats, but the checkpoint holds it quantised",
    );
    assert_fails(weights.fp8_matrix("w_scale_inv", 2, 1), "name its module in `except`");
}

#[test]
fn a_file_cut_anywhere_is_called_cut_short() {
    let dir = single(&[tensor("a", Dtype::BF16, &[17])]);
    let path = dir.path().join(SINGLE);
    let whole = fs::read(&path).unwrap();
    for length in 0..whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        assert_fails(Weights::open(dir.path()), &format!("cut short: it has {length} bytes"));
    }
}

#[test]
fn a_checkpoint_that_changes_after_it_is_opened_gives_an_error_and_no_signal() {
    type Change = fn(&Path) -> std::io::Result<()>;
    let changes: [(&str, Change); 6] = [
        ("c.safetensors", |path| fs::File::options().write(true).open(path)?.set_len(783)),
        ("c.safetensors", |path| fs::write(path, "")),
        ("c.safetensors", |path| fs::write(path, vec![7; fs::read(path)?.len()])),
        ("c.safetensors", |path| fs::rename(path.with_file_name("spare"), path)),
        (INDEX, |path| fs::remove_file(path)),
        (CONFIG, |path| fs::write(path, "{}")),
    ];
    for (name, change) in changes {
        let dir = sharded(&three_formats());
        let shard = dir.path().join("c.safetensors");
        fs::copy(&shard, dir.path().join("spare")).unwrap();
        // A clock's tick may be longer than this test.
        fs::File::open(&shard).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        let weights = Weights::open(dir.path()).unwrap();
        let matrix = weights.floats("c", 17, 783).unwrap();
        weights.check_unchanged().unwrap();
        change(&dir.path().join(name)).unwrap();
        matrix.read_f32(16, &mut [0.0; 783]);
        let complaint = format!("{name} changed while the model was loading");
        assert_fails(weights.check_unchanged(), &complaint);
        assert_fails(weights.digest(dir.path(), 2), &complaint);
    }
}

#[test]
fn a_read_that_failed_is_an_error_though_the_file_looks_as_it_did() {
    let dir = single(&three_formats());
    let path = dir.path().join(SINGLE);
    let (whole, written) = (fs::read(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
    let [hit, spared] = [(); 2].map(|()| Weights::open(dir.path()).unwrap());
    fs::write(&path, "").unwrap();
    hit.floats("a", 17, 783).unwrap().read_f32(16, &mut [0.0; 783]);
    fs::write(&path, whole).unwrap();
    fs::File::open(&path).unwrap().set_modified(written).unwrap();
    assert_fails(hit.check_unchanged(), "part of it could not be read");
    spared.check_unchanged().unwrap();
}

#[test]
fn each_broken_folder_names_its_cause() {
    let dir = sharded(&three_formats());
    let path = |name| dir.path().join(name);
    let weights = Weights::open(dir.path()).unwrap();
    assert_fails(weights.plain_vector("d", 1), "needs the tensor d");
    assert_fails(weights.floats("a", 783, 17), "[17, 783], but the spec needs [783, 17]");
    drop(weights);

    fs::copy(path("a.safetensors"), path("b.safetensors")).unwrap();
    assert_fails(Weights::open(dir.path()), "a is in another shard too");
    fs::write(path("b.safetensors"), "version https://git-lfs.github.com/spec/v1").unwrap();
    assert_fails(Weights::open(dir.path()), "Git LFS pointer");
    fs::write(path("b.safetensors"), "<html>Not found</html>").unwrap();
    assert_fails(Weights::open(dir.path()), "does not start with a safetensors header");
    fs::remove_file(path("b.safetensors")).unwrap();
    assert_fails(Weights::open(dir.path()), "b.safetensors: No such file");
    fs::remove_file(path(INDEX)).unwrap();
    assert_fails(Weights::open(dir.path()), "holds no weights");
    fs::write(path("pytorch_model.bin"), "").unwrap();
    assert_fails(Weights::open(dir.path()), "pytorch_model.bin is a pickle");
}

#[test]
fn random_weights_follow_seed_and_name_and_preserve_size() {
    let row = |seed, name, row| {
        let mut out = vec![0.0; 4096];
        Weights::random(seed).floats(name, 2, 4096).unwrap().read_f32(row, &mut out);
        out
    };
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let first = row(1, "a", 0);
    assert_eq!(first, row(1, "a", 0));
    assert!((dot(&first, &first) - 1.0).abs() < 0.1);
    for other in [row(2, "a", 0), row(1, "b", 0), row(1, "a", 1)] {
        assert!(dot(&first, &other).abs() < 0.1);
    }
    let weights = Weights::random(1);
    assert!(
        weights
            .plain_vector("norm.weight", 17)
            .unwrap()
            .iter()
            .all(|gain| (gain - 1.0).abs() < 0.11)
    );
    assert!(weights.fp8_matrix("a", 15, 783).unwrap().numbers(14).iter().all(|it| it.abs() < 0.3));
}

#[test]
fn the_digest_follows_content_and_ignores_sharding_and_threads() {
    let digest = |dir: &TempDir, threads| {
        Weights::open(dir.path()).unwrap().digest(dir.path(), threads).unwrap()
    };
    let mut tensors = three_formats();
    let dir = single(&tensors);
    let first = digest(&dir, 1);
    // Operators pin digests, so this one must hold in every release.
    assert_eq!(first, "blake3:c5a0661877d667579641c2ab976e64781af03cc15594c591079de943ad4e17bf");
    assert_eq!(first, digest(&sharded(&tensors), 2));
    fs::create_dir(dir.path().join("additional_chat_templates")).unwrap();
    fs::write(dir.path().join(TOOL_TEMPLATE), "a").unwrap();
    assert_eq!(digest(&dir, 1), format!("{first}+{}", blake3::hash(b"a")));
    fs::remove_file(dir.path().join(TOOL_TEMPLATE)).unwrap();
    fs::write(dir.path().join("chat_template.jinja"), "").unwrap();
    assert_ne!(first, digest(&dir, 1));
    *tensors[2].3.last_mut().unwrap() ^= 1;
    assert_ne!(first, digest(&single(&tensors), 1));
}

#[test]
fn a_tied_matrix_may_be_saved_under_either_name_or_both_but_not_differently() {
    let tied = |tensors: &[Stored]| -> Result<Vec<f32>> {
        let (dir, mut row) = (single(tensors), vec![0.0; 783]);
        let mut weights = Weights::open(dir.path())?;
        weights.tie("a", "c", [17, 783])?;
        weights.floats("a", 17, 783)?.read_f32(16, &mut row);
        weights.check_all_read(&[]).map(|()| row)
    };
    let [embedding, _, mut head] = three_formats();
    for saved in [&[embedding.clone()][..], &[head.clone()], &[embedding.clone(), head.clone()]] {
        assert_eq!(tied(saved).unwrap(), values(17 * 783)[16 * 783..]);
    }
    *head.3.last_mut().unwrap() ^= 1;
    assert_fails(tied(&[embedding, head]), "c differs from its a in row 16");
}

#[test]
fn a_tensor_that_the_model_ignores_is_an_error_unless_excused() {
    let dir = single(&["l.7.w", "l.78.w", "l.7.bias"].map(|name| tensor(name, Dtype::F32, &[1])));
    let weights = Weights::open(dir.path()).unwrap();
    let excused = ["*.78.*".to_owned()];
    weights.plain_vector("l.7.w", 1).unwrap();
    assert_fails(weights.check_all_read(&excused), "no use for l.7.bias");
    weights.plain_vector("l.7.bias", 1).unwrap();
    weights.check_all_read(&excused).unwrap();
}

#[test]
fn a_pattern_matches_whole_names_however_many_stars_it_has() {
    let (name, stars) = ("model.layers.78.self_attn.q_proj.weight", "*".repeat(200));
    for glob in [name, "*", "model.*", "*.78.*", "m*.7*8.*.*.weight", &format!("{stars}q{stars}")] {
        assert!(matches(glob, name), "{glob}");
    }
    for glob in ["model", "*.7.*", "*q_proj*78*", &format!("{name}*t"), &format!("{stars}x{stars}")]
    {
        assert!(!matches(glob, name), "{glob}");
    }
}

#[test]
fn a_vector_or_a_scale_that_is_not_finite_is_refused_by_name() {
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        let mut tensors = [
            tensor("bias", Dtype::F32, &[17]),
            tensor("w_scale_inv", Dtype::F32, &[2, 1]),
            tensor("w", Dtype::F8_E4M3, &[129, 17]),
        ];
        for (.., bytes) in &mut tensors[..2] {
            *bytes.last_chunk_mut().unwrap() = bad.to_le_bytes();
        }
        let dir = single(&tensors);
        let weights = Weights::open(dir.path()).unwrap();
        assert_fails(weights.plain_vector("bias", 17), "bias holds a value that is not finite");
        assert_fails(weights.fp8_matrix("w", 129, 17), "w_scale_inv holds a value that is not");
    }
}
