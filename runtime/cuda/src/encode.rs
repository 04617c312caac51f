//! Writes a step as the records that kernels read, and reads their results.
//!
//! Kernels trust those records, so every index in a step is checked here.

use std::ops::Range;

use plimsoll_cuda_program::{Count, Program, wire};
use plimsoll_engine::backend::Fault;
use plimsoll_engine::step::{MAX_TOP, Pick, Sample, Sampled, Span, Step, StepOutput};

use crate::device::Counts;

/// A step's sizes, and the parts of scratch that its records fill.
pub struct Encoded {
    pub counts: Counts,
    /// What every device needs.
    pub common: [Range<u64>; 2],
    /// What only the sampler needs.
    pub sampling: [Range<u64>; 2],
}

fn require(holds: bool, otherwise: &str) -> Result<(), Fault> {
    holds
        .then_some(())
        .ok_or_else(|| Fault(format!("the engine built an invalid step: {otherwise}")))
}

fn within(range: &Range<u32>, length: usize) -> bool {
    range.start <= range.end && range.end as usize <= length
}

fn check(step: &Step, program: &Program, pages: u64) -> Result<(), Fault> {
    let (batch, vocab) = (program.batch as usize, program.vocab);
    let (window, mask_words) =
        (program.context.div_ceil(program.page), vocab.div_ceil(32) as usize);
    let fits = (1..=program.chunk as usize).contains(&step.tokens.len())
        && step.spans.len() <= batch
        && step.samples.len() <= batch
        && step.pages.len() <= batch * window as usize
        && step.adjustments.len() <= wire::adjustments(vocab)
        && step.masks.len() <= batch * mask_words;
    require(fits, "it is empty or beyond the limits")?;
    require(
        step.pages.iter().all(|page| u64::from(page.id) < pages),
        "a page is outside the pool",
    )?;
    let adjusted = step.adjustments.iter().map(|adjustment| adjustment.token);
    let given = step.samples.iter().filter_map(|sample| match sample.pick {
        Pick::Given(token) => Some(token),
        _ => None,
    });
    let known = step.tokens.iter().copied().chain(adjusted).chain(given).all(|token| token < vocab);
    require(known, "a token is outside the vocabulary")?;
    let mut next = 0;
    for span in &step.spans {
        require(span.rows.start == next && span.rows.end > next, "the spans are out of order")?;
        next = span.rows.end;
        let end = u64::from(span.position) + span.rows.len() as u64;
        require(end <= program.context.into(), "a span is beyond the window")?;
        let covered = span.pages.len() as u64 * u64::from(program.page) >= end;
        require(within(&span.pages, step.pages.len()) && covered, "a span lacks pages")?;
        require((span.slot as usize) < wire::slots(program.batch), "a slot does not exist")?;
    }
    require(next as usize == step.tokens.len(), "the spans do not cover the rows")?;
    // A graph is chosen by the rows, so a further sample would come back as an earlier step left it.
    let ascending = step.samples.is_sorted_by(|one, next| one.row < next.row);
    require(ascending, "the samples are out of order, or two have one row")?;
    for sample in &step.samples {
        let has_row = |span: &Span| span.rows.contains(&sample.row);
        let valid = step.spans.get(sample.span as usize).is_some_and(has_row)
            && within(&sample.adjustments, step.adjustments.len())
            && sample.mask.is_none_or(|mask| (mask as usize) < step.masks.len() / mask_words)
            && sample.logprobs.is_none_or(|count| usize::from(count) <= MAX_TOP);
        require(valid, "a sample refers to something that the step lacks")?;
    }
    Ok(())
}

/// The host's image of scratch from `origin` on.
struct Image<'a> {
    words: &'a mut [u32],
    origin: u64,
}

impl Image<'_> {
    /// Writes records from `offset`, and returns the bytes that they fill.
    fn put<const WORDS: usize>(
        &mut self,
        offset: u64,
        records: impl IntoIterator<Item = [u32; WORDS]>,
    ) -> Range<u64> {
        let start = ((offset - self.origin) / 4) as usize;
        let mut end = start;
        for record in records {
            self.words[end..end + WORDS].copy_from_slice(&record);
            end += WORDS;
        }
        offset..offset + 4 * (end - start) as u64
    }
}

fn sample_record(sample: &Sample, step: &Step) -> [u32; wire::SAMPLE_WORDS] {
    let [pick, token_or_top_k, temperature, top_p, min_p, uniform] = match sample.pick {
        Pick::Given(token) => [0, token, 0, 0, 0, 0],
        Pick::Greedy => [1, 0, 0, 0, 0, 0],
        Pick::Draw(draw) => {
            let [temperature, top_p, min_p] =
                [draw.temperature, draw.top_p, draw.min_p].map(f32::to_bits);
            [2, draw.top_k, temperature, top_p, min_p, draw.uniform]
        }
    };
    let (row, slot, Range { start, end }) =
        (sample.row, step.spans[sample.span as usize].slot, sample.adjustments.clone());
    let mask = sample.mask.unwrap_or(wire::NONE);
    let logprobs = sample.logprobs.map_or(wire::NONE, u32::from);
    [
        row,
        slot,
        pick,
        token_or_top_k,
        temperature,
        top_p,
        min_p,
        uniform,
        start,
        end,
        mask,
        logprobs,
    ]
}

/// Writes `step` into `words`, which mirror scratch from `buffers.bad` to `buffers.end`. The pool
/// has `pages` pages.
pub fn encode(
    step: &Step,
    program: &Program,
    pages: u64,
    words: &mut [u32],
) -> Result<Encoded, Fault> {
    check(step, program, pages)?;
    let (buffers, page) = (&program.buffers, program.page);
    let mut image = Image { words, origin: buffers.bad };
    let spans =
        || (0u32..).zip(&step.spans).map(|(index, span)| (index, span, span.rows.len() as u32));

    image.put(buffers.bad, spans().map(|_| [0]));
    let span_record = |(_, span, rows): (_, &Span, u32)| {
        [span.position, span.pages.start, (span.position + rows).div_ceil(page)]
    };
    image.put::<{ wire::SPAN_WORDS }>(buffers.spans, spans().map(span_record));
    image.put(buffers.samples, step.samples.iter().map(|sample| sample_record(sample, step)));
    let rows = spans().flat_map(|(index, span, _)| {
        (span.position..).zip(span.rows.clone()).map(move |(position, row)| {
            let token =
                if span.carried { wire::CARRIED | span.slot } else { step.tokens[row as usize] };
            [token, index, position, step.pages[(span.pages.start + position / page) as usize].id]
        })
    });
    image.put::<{ wire::ROW_WORDS }>(buffers.rows, rows);

    // Later rows and later segments have more keys, so they start first.
    let tiles = spans().filter(|(.., rows)| *rows > 1).flat_map(|(index, span, rows)| {
        (0..rows).step_by(wire::TILE_ROWS as usize).rev().map(move |first| {
            let length = (rows - first).min(wire::TILE_ROWS);
            [index, span.pages.start, span.rows.start + first, length, span.position + first, 0]
        })
    });
    let tiles = image.put::<{ wire::WORK_WORDS }>(buffers.tiles, tiles);
    let splits = spans().filter(|(.., rows)| *rows == 1).flat_map(|(index, span, _)| {
        let work =
            move |segment| [index, span.pages.start, span.rows.start, 1, span.position, segment];
        (0..wire::segments(span.position + 1)).rev().map(work)
    });
    let splits = image.put::<{ wire::WORK_WORDS }>(buffers.splits, splits);

    let works = |bytes: &Range<u64>| (bytes.end - bytes.start) as usize / (4 * wire::WORK_WORDS);
    let counts =
        [step.tokens.len(), step.spans.len(), step.samples.len(), works(&tiles), works(&splits)];
    let counts = Counts(counts.map(|count| count as u32));
    let check_stamps = plimsoll_engine::faults::check_stamps().into();
    image.put(buffers.counts, counts.0.into_iter().chain([check_stamps]).map(|word| [word]));

    let pages = step.pages.iter().map(|page| [page.id, page.generation]);
    let adjustments =
        step.adjustments.iter().map(|one| [one.token, one.repetition.to_bits(), one.add.to_bits()]);
    Ok(Encoded {
        counts,
        common: [buffers.bad..splits.end, image.put::<{ wire::PAGE_WORDS }>(buffers.pages, pages)],
        sampling: [
            image.put::<{ wire::ADJUSTMENT_WORDS }>(buffers.adjustments, adjustments),
            image.put(buffers.masks, step.masks.iter().map(|&word| [word])),
        ],
    })
}

/// Reads a step's results from `words`, which mirror scratch from `buffers.results`.
pub fn decode(words: &[u32], program: &Program, counts: Counts, output: &mut StepOutput) {
    const { assert!(wire::RESULT_WORDS == 2 + 2 * MAX_TOP) };
    let sampled = |record: &[u32]| Sampled {
        token: Some(record[0]).filter(|&token| token != wire::NONE),
        logprob: f32::from_bits(record[1]),
        top: std::array::from_fn(|i| (record[2 + 2 * i], f32::from_bits(record[3 + 2 * i]))),
    };
    let records = words.chunks_exact(wire::RESULT_WORDS).take(counts.of(Count::Samples) as usize);
    output.samples.clear();
    output.samples.extend(records.map(sampled));
    let flags = &words[((program.buffers.bad - program.buffers.results) / 4) as usize..];
    output.bad_stamps.clear();
    output
        .bad_stamps
        .extend(flags[..counts.of(Count::Spans) as usize].iter().map(|&flag| flag != 0));
}
