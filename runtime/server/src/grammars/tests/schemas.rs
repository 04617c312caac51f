//! Seeded schemas that lean towards whatever multiplies: products, repeats, references and width.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::api::limits::SCHEMA_BYTES;

const DEFINITIONS: usize = 3;

/// One that the server would not refuse for its size.
pub fn generate(seed: u64) -> Value {
    let mut random = Random { rng: Rng::with_seed(seed), left: 0 };
    loop {
        random.left = random.pick(&[10, 40, 400, 4_000]);
        let mut schema = random.schema(4);
        if schema.to_string().contains("#/$defs") {
            schema["$defs"] = random.fields(DEFINITIONS, |_, n| format!("d{n}"), 2);
        }
        if schema.to_string().len() <= SCHEMA_BYTES {
            return schema;
        }
    }
}

struct Random {
    rng: Rng,
    /// The parts that may still be made.
    left: usize,
}

impl Random {
    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.rng.usize(..items.len())]
    }

    /// Mostly a few, and sometimes as many as are allowed.
    fn count(&mut self) -> usize {
        let count = self.pick(&[1, 1, 2, 2, 2, 3, 3, 5, 12, 20, 40, 150, 500, 4_000]);
        let count = count.min(self.left).max(1);
        self.left = self.left.saturating_sub(count);
        count
    }

    fn bound(&mut self) -> u64 {
        self.pick(&[0, 1, 1, 2, 3, 7, 17, 100, 783, 65_536, 1_000_000_000, 1 << 40])
    }

    fn list(&mut self, depth: u32) -> Value {
        let count = self.count();
        // Members that differ only in a number are the hardest to tell apart.
        if self.rng.bool() {
            let member = self.schema(depth).to_string();
            let count = count.min(SCHEMA_BYTES / member.len());
            let numbered = |n| member.replace('№', &format!("{n}")).parse::<Value>().unwrap();
            return (0..count).map(numbered).collect();
        }
        (0..count).map(|_| self.schema(depth)).collect()
    }

    fn fields(&mut self, count: usize, name: fn(&mut Self, usize) -> String, depth: u32) -> Value {
        (0..count).map(|n| (name(self, n), self.schema(depth))).collect::<Map<_, _>>().into()
    }

    fn schema(&mut self, depth: u32) -> Value {
        let inner = depth.saturating_sub(1);
        match self.rng.usize(..if depth == 0 || self.left == 0 { 8 } else { 18 }) {
            0 => json!({"type": self.pick(&["null", "boolean", "integer", "string", "object"])}),
            1 | 2 => json!({"type": "string", "pattern": self.pattern()}),
            3 => {
                let mut schema = json!({"type": "string"});
                schema[self.pick(&["minLength", "maxLength"])] = self.bound().into();
                match self.rng.usize(..3) {
                    0 => schema["pattern"] = self.pattern().into(),
                    1 => {
                        schema["format"] = self.pick(&["email", "uri", "date-time", "ipv6"]).into()
                    }
                    _ => {}
                }
                schema
            }
            4 => json!({
                "type": self.pick(&["integer", "number"]),
                "minimum": self.pick(&[-1e18, -0.5, 0.0, 1e-300, 3.0]),
                "exclusiveMaximum": self.pick(&[3.5, 783.0, 123_456.789, 1e18]),
                "multipleOf": self.pick(&[1.0, 1.0, 3.0, 0.01, 1e-9, 999_983.0]),
            }),
            5 => json!({"enum": (0..self.count()).map(|n| format!("№ v{n}")).collect::<Value>()}),
            6 => json!({"const": vec![json!({"№": [0]}); self.count()]}),
            7 => match self.rng.usize(..=DEFINITIONS) {
                DEFINITIONS => json!({"$ref": "#"}),
                n => json!({"$ref": format!("#/$defs/d{n}")}),
            },
            8..=10 => {
                let count = self.count().min(500);
                let properties = self.fields(count, |_, n| format!("k{n}"), inner);
                let every = self.pick(&[1, 2, 999]);
                let required: Value = (1..count).step_by(every).map(|n| format!("k{n}")).collect();
                json!({
                    "type": "object", "properties": properties, "required": required,
                    "additionalProperties": self.rng.bool(),
                    "minProperties": self.pick(&[0, 0, 0, 1]),
                })
            }
            11 => {
                let count = self.count().min(40);
                json!({"patternProperties": self.fields(count, |it, _| it.pattern(), inner)})
            }
            12 => {
                let mut schema = json!({"type": "array", "items": self.schema(inner)});
                schema[self.pick(&["minItems", "maxItems"])] = self.bound().into();
                schema
            }
            13 => json!({"type": "array", "prefixItems": self.list(inner)}),
            _ => {
                json!({self.pick(&["anyOf", "anyOf", "allOf", "allOf", "oneOf"]): self.list(inner)})
            }
        }
    }

    fn pattern(&mut self) -> String {
        let (flags, body) = (self.pick(&["", "", "", "(?i)", "(?s)"]), self.expression(3));
        match self.rng.usize(..4) {
            0 => format!("{flags}{body}"),
            1 => format!("{flags}^x{{{}}}({body})?$", self.pick(&[1, 8, 30])),
            _ => format!("{flags}^{body}$"),
        }
    }

    fn expression(&mut self, depth: u32) -> String {
        const ATOMS: [&str; 12] = [
            "a", "a№", "cc", ".", ".*", "[a-y]?", "[ab]", r"\d", r"\S", r"\p{L}", r"\p{Any}",
            "[^é]",
        ];
        if depth == 0 {
            return self.pick(&ATOMS).into();
        }
        let part = self.expression(depth - 1);
        match self.rng.usize(..7) {
            0 => part.repeat(self.count().min(SCHEMA_BYTES / 8 / part.len()).max(1)),
            1 => format!("({part}|{})", self.expression(depth - 1)),
            2 => format!("({part}){}", self.pick(&["*", "+", "?"])),
            3 => format!("({part}){{{},{}}}", self.rng.usize(..2), 1 + self.bound() % 100_000),
            4 => part,
            _ => part + &self.expression(depth - 1),
        }
    }
}
