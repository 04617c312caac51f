//! The formats of tool calls.

/// A reply's calls are `trigger first CALL (next CALL)* last`, and each is `head body tail`.
/// All of those but the body are [patterns](super::Pattern).
pub(crate) struct CallFormat {
    pub name: &'static str,
    /// What the source of a template that teaches it holds.
    pub signs: &'static [&'static str],
    /// The one marker that ends prose or reasoning. Without one, no call can follow those directly.
    pub trigger: &'static str,
    pub first: &'static str,
    /// `None` if a reply ends with its first call.
    pub next: Option<&'static str>,
    /// Any one of these. The first is the usual one.
    pub heads: &'static [&'static str],
    pub body: Body,
    pub tail: &'static str,
    pub last: &'static str,
    /// What models also write before a body. The parser reads these, and no grammar allows them.
    pub slips: &'static [&'static str],
    /// The tokens that end a reply, whether or not the checkpoint lists them.
    pub ends: &'static [&'static str],
    pub ids: Ids,
    /// The markers around the list of tools, for a template that does not write one.
    pub listing: Option<[&'static str; 2]>,
}

pub(crate) enum Body {
    /// `{"name": "f", KEY: {"x": 1}}`
    Object {
        key: &'static str,
    },
    /// `{"x": 1}`
    Json,
    Pairs(Pairs),
    /// `{x:1,y:[QUOTEaQUOTE]}`: JSON with its keys bare and sorted, and its strings as they are.
    Relaxed {
        quote: &'static str,
    },
}

/// `(head pad VALUE pad end after)* close`, where strings are as they are and other values are JSON.
pub(crate) struct Pairs {
    pub head: &'static str,
    /// The head of a string, if that has its own. Otherwise only the schema tells `1` from `"1"`.
    pub text_head: Option<&'static str>,
    pub pad: &'static str,
    /// One marker.
    pub end: &'static str,
    pub after: &'static str,
    pub close: &'static str,
}

/// How the model expects earlier calls and their results to be labelled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ids {
    Any,
    /// Nine letters and digits.
    Nine,
    /// `functions.NAME:N`, counted through the conversation.
    Counted,
}

impl CallFormat {
    /// For a template that teaches none.
    pub const DEFAULT: &CallFormat = &HERMES;

    /// Whether nothing marks a call, which is then only what opens the answer and names a tool.
    pub fn is_bare(&self) -> bool {
        self.trigger.is_empty() && self.heads == [""]
    }
}

/// The first whose signs a template has is that template's.
pub(super) const ALL: [&CallFormat; 13] = [
    &HARMONY,
    &GEMMA4,
    &KIMI_K2,
    &DEEPSEEK_V32,
    &DEEPSEEK_V3,
    &DEEPSEEK_V31,
    &MISTRAL,
    &MISTRAL_LIST,
    &GLM,
    &QWEN3_CODER,
    &HERMES,
    &PHI4_MINI,
    &LLAMA3,
];

const PLAIN: CallFormat = CallFormat {
    name: "",
    signs: &[],
    trigger: "",
    first: "",
    next: Some(""),
    heads: &[""],
    body: Body::Object { key: "arguments" },
    tail: "",
    last: "",
    slips: &[],
    ends: &[],
    ids: Ids::Any,
    listing: None,
};

const HERMES: CallFormat = CallFormat {
    name: "hermes",
    signs: &["<tool_call>"],
    trigger: "<tool_call>",
    first: "\n",
    next: Some("\n<tool_call>\n"),
    tail: "\n</tool_call>",
    ..PLAIN
};

const LLAMA3: CallFormat = CallFormat {
    name: "llama3",
    signs: &["tools", "<|start_header_id|>", "\"parameters\"", "!<function="],
    next: Some("; "),
    body: Body::Object { key: "parameters" },
    ..PLAIN
};

const MISTRAL_LIST: CallFormat = CallFormat {
    name: "mistral_list",
    signs: &["[TOOL_CALLS]"],
    trigger: "[TOOL_CALLS]",
    first: "{space}[",
    next: Some(", "),
    last: "]",
    ids: Ids::Nine,
    ..PLAIN
};

const MISTRAL: CallFormat = CallFormat {
    name: "mistral",
    signs: &["[TOOL_CALLS]", "[ARGS]"],
    trigger: "[TOOL_CALLS]",
    next: Some("[TOOL_CALLS]"),
    heads: &["{name}[ARGS]", "{name}[CALL_ID]{id}[ARGS]"],
    body: Body::Json,
    slips: &["[TOOL_CALLS]{name}"],
    ids: Ids::Nine,
    ..PLAIN
};

const PHI4_MINI: CallFormat = CallFormat {
    name: "phi4_mini",
    signs: &["<|tool|>", "<|/tool|>"],
    trigger: "<|tool_call|>",
    first: "[",
    next: Some(", "),
    last: "]<|/tool_call|>",
    slips: &["functools["],
    listing: Some(["<|tool|>", "<|/tool|>"]),
    ..PLAIN
};

const QWEN3_CODER: CallFormat = CallFormat {
    name: "qwen3_coder",
    signs: &["<tool_call>", "<function="],
    heads: &["<function={name}>\n"],
    body: Body::Pairs(Pairs {
        head: "<parameter={key}>",
        text_head: None,
        pad: "\n",
        end: "</parameter>",
        after: "\n",
        close: "</function>",
    }),
    slips: &["<function={name}>"],
    ..HERMES
};

/// GLM-4.5 and 4.6 break lines where later ones write nothing.
const GLM: CallFormat = CallFormat {
    name: "glm",
    signs: &["<tool_call>", "<arg_key>"],
    trigger: "<tool_call>",
    next: Some("{space}<tool_call>"),
    heads: &["{name}{space}"],
    body: Body::Pairs(Pairs {
        head: "<arg_key>{key}</arg_key>{space}<arg_value>",
        text_head: None,
        pad: "",
        end: "</arg_value>",
        after: "{space}",
        close: "</tool_call>",
    }),
    ends: &["<|observation|>"],
    ..PLAIN
};

/// A call is a message with a recipient, which may stand before its channel or after it.
const HARMONY: CallFormat = CallFormat {
    name: "harmony",
    signs: &["<|channel|>", "<|message|>"],
    next: None,
    heads: &[
        "<|channel|>commentary to=functions.{name}{space}<|constrain|>json<|message|>",
        " to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>",
        " to=functions.{name}<|channel|>commentary json<|message|>",
    ],
    body: Body::Json,
    slips: &[
        "<|channel|>{id} to=functions.{name}{any}<|message|>",
        "<|channel|>{id} to={name}{any}<|message|>",
        "to=functions.{name}<|channel|>{any}<|message|>",
        "to={name}<|channel|>{any}<|message|>",
    ],
    ends: &["<|call|>"],
    ..PLAIN
};

const DEEPSEEK_V31: CallFormat = CallFormat {
    name: "deepseek_v31",
    signs: &["<｜tool▁call▁begin｜>"],
    trigger: "<｜tool▁calls▁begin｜>",
    heads: &["<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>"],
    body: Body::Json,
    tail: "<｜tool▁call▁end｜>",
    last: "<｜tool▁calls▁end｜>",
    ..PLAIN
};

const DEEPSEEK_V3: CallFormat = CallFormat {
    name: "deepseek_v3",
    signs: &["<｜tool▁call▁begin｜>", "```json"],
    next: Some("\n"),
    heads: &["<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n"],
    tail: "\n```<｜tool▁call▁end｜>",
    ..DEEPSEEK_V31
};

const DEEPSEEK_V32: CallFormat = CallFormat {
    name: "deepseek_v32",
    signs: &["｜DSML｜", "function_calls"],
    trigger: "<｜DSML｜function_calls>",
    first: "\n",
    heads: &["<｜DSML｜invoke name=\"{name}\">\n"],
    body: Body::Pairs(Pairs {
        head: "<｜DSML｜parameter name=\"{key}\" string=\"false\">",
        text_head: Some("<｜DSML｜parameter name=\"{key}\" string=\"true\">"),
        pad: "",
        end: "</｜DSML｜parameter>",
        after: "\n",
        close: "</｜DSML｜invoke>",
    }),
    tail: "\n",
    last: "</｜DSML｜function_calls>",
    ..PLAIN
};

const KIMI_K2: CallFormat = CallFormat {
    name: "kimi_k2",
    signs: &["<|tool_calls_section_begin|>"],
    trigger: "<|tool_calls_section_begin|>",
    heads: &["<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>"],
    body: Body::Json,
    tail: "<|tool_call_end|>",
    last: "<|tool_calls_section_end|>",
    ids: Ids::Counted,
    ..PLAIN
};

const GEMMA4: CallFormat = CallFormat {
    name: "gemma4",
    signs: &["<|tool_call>"],
    trigger: "<|tool_call>",
    next: Some("<|tool_call>"),
    heads: &["call:{name}"],
    body: Body::Relaxed { quote: "<|\"|>" },
    tail: "<tool_call|>",
    ends: &["<|tool_response>"],
    ..PLAIN
};
