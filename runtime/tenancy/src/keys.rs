//! The keys file: one `TENANT SECRET [name=value…]` a line.
//!
//! Any word of a wrong line may be a secret, so no error quotes one.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use plimsoll_capacity::Share;
use plimsoll_engine::{Tenant, TenantLimits};
use ring::digest::{SHA256, digest};
use secrecy::SecretString;
use subtle::ConstantTimeEq;

const MAX_NAME_BYTES: usize = 128;
const MAX_SECRET_BYTES: usize = 4_096;
const OPTIONS: [&str; 4] = ["id", "running", "queued", "kv_share"];
const NAME_RULE: &str = "must be 1 to 128 bytes of letters, digits and `-_.@/+`";

/// The keys in force. Only their digests are kept.
pub struct Keys(HashMap<Digest, Key>);

/// Whom a secret identifies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    /// With the lowest of the ceilings that its keys give.
    pub tenant: Tenant,
    /// Its `id=`, or else eight hex digits derived from the secret.
    pub id: Arc<str>,
}

/// Why a keys file was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeysError {
    #[error("it is not UTF-8 text")]
    Encoding,
    #[error("it is empty")]
    Empty,
    #[error("line {0}: {1}")]
    Line(usize, String),
}

/// A secret's SHA-256, which is compared in constant time.
#[derive(Clone, Copy, Eq)]
struct Digest([u8; 32]);

impl Digest {
    fn of(secret: &[u8]) -> Self {
        Self(digest(&SHA256, secret).as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

impl PartialEq for Digest {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Hash for Digest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl Keys {
    /// A file of comments alone is valid, and revokes every key. A blank one is taken for a
    /// write that failed.
    pub fn parse(file: &[u8]) -> Result<Self, KeysError> {
        let lines = lines(file)?;
        let mut limits = HashMap::<&str, TenantLimits>::new();
        let mut first_use = HashMap::new();
        for (number, line) in &lines {
            let lowest = limits.entry(line.tenant).or_default();
            *lowest = lowest.within(line.limits);
            if let Some(earlier) = first_use.insert(line.digest, number) {
                return Err(KeysError::Line(
                    *number,
                    format!("line {earlier} has the same secret"),
                ));
            }
        }
        let key = |(_, line): &(usize, Line)| {
            let tenant = Tenant { name: line.tenant.into(), limits: limits[line.tenant] };
            let derived = || hex::encode(&Digest::of(&line.digest.0).0[..4]).into();
            (line.digest, Key { tenant, id: line.id.map_or_else(derived, Arc::from) })
        };
        Ok(Self(lines.iter().map(key).collect()))
    }

    /// The key that has this secret.
    pub fn find(&self, secret: &[u8]) -> Option<&Key> {
        self.0.get(&Digest::of(secret))
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}

/// For a client: each tenant's first secret that is not written as a digest, in the file's order.
pub fn secrets(file: &[u8]) -> Result<Vec<(Tenant, SecretString)>, KeysError> {
    let keys = Keys::parse(file)?;
    let mut found = Vec::<(Tenant, SecretString)>::new();
    for (_, line) in lines(file)? {
        if let Some(secret) = line.secret
            && found.iter().all(|(tenant, _)| &*tenant.name != line.tenant)
        {
            found.push((keys.0[&line.digest].tenant.clone(), secret.into()));
        }
    }
    Ok(found)
}

struct Line<'a> {
    tenant: &'a str,
    secret: Option<&'a str>,
    digest: Digest,
    id: Option<&'a str>,
    limits: TenantLimits,
}

/// The lines that hold a key, with their numbers.
fn lines(file: &[u8]) -> Result<Vec<(usize, Line<'_>)>, KeysError> {
    let text = str::from_utf8(file).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or(KeysError::Encoding)?;
    if text.trim_start_matches('\u{feff}').trim().is_empty() {
        return Err(KeysError::Empty);
    }
    let mut parsed = Vec::new();
    for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
        // Joining files leaves byte-order marks at the start of any line.
        let words = line.trim_start_matches('\u{feff}').split_whitespace();
        let words: Vec<_> = words.take_while(|word| !word.starts_with('#')).collect();
        if !words.is_empty() {
            parsed.push((number, parse_line(&words).map_err(|why| KeysError::Line(number, why))?));
        }
    }
    Ok(parsed)
}

fn parse_line<'a>(words: &[&'a str]) -> Result<Line<'a>, String> {
    let &[tenant, secret, ref options @ ..] = words else {
        return Err("a key is a tenant, a space and a secret".into());
    };
    if !is_name(tenant) {
        return Err(format!("the tenant's name {NAME_RULE}"));
    }
    if tenant.eq_ignore_ascii_case("tenant") && ["secret", "key"].contains(&&*secret.to_lowercase())
    {
        return Err("a heading would be a working key; start it with `#`".into());
    }
    let (secret, digest) = parse_secret(secret)?;
    let mut line = Line { tenant, secret, digest, id: None, limits: TenantLimits::default() };
    for (place, option) in (3..).zip(options) {
        let (name, value) = option.split_once('=').unwrap_or_default();
        let count = |least: u32| match value.parse() {
            Ok(count) if count >= least => Ok(count),
            _ => Err(format!("`{name}=` must be a whole number, {least} or more")),
        };
        let repeated = match name {
            "id" if is_name(value) => line.id.replace(value).is_some(),
            "id" => return Err(format!("`id=` {NAME_RULE}")),
            "running" => line.limits.running.replace(count(1)?).is_some(),
            "queued" => line.limits.queued.replace(count(0)?).is_some(),
            "kv_share" => line.limits.kv_share.replace(parse_share(value)?).is_some(),
            _ => return Err(format!("word {place} is none of `{}=`", OPTIONS.join("=`, `"))),
        };
        if repeated {
            return Err(format!("`{name}=` is given twice"));
        }
    }
    Ok(line)
}

fn parse_secret(word: &str) -> Result<(Option<&str>, Digest), &'static str> {
    if word.get(..7).is_some_and(|start| start.eq_ignore_ascii_case("sha256:")) {
        let mut digest = [0; 32];
        hex::decode_to_slice(&word[7..], &mut digest)
            .map_err(|_| "`sha256:` needs 64 hex digits")?;
        if Digest(digest) == Digest::of(b"") {
            return Err("this is the digest of an empty secret");
        }
        return Ok((None, Digest(digest)));
    }
    if word.split_once('=').is_some_and(|(name, _)| OPTIONS.contains(&name)) {
        Err("the secret is missing: it comes before the options")
    } else if word.contains('#') {
        Err("the secret holds `#`; put a space before a comment, or write the secret as `sha256:`")
    } else if word.starts_with(['"', '\'']) || word.ends_with([',', ';']) {
        Err("a secret takes no quotes around it and no separator after it")
    } else if word.len() > MAX_SECRET_BYTES || !word.bytes().all(|byte| byte.is_ascii_graphic()) {
        Err("a secret must be at most 4096 printable ASCII characters")
    } else {
        Ok((Some(word), Digest::of(word.as_bytes())))
    }
}

fn parse_share(value: &str) -> Result<Share, &'static str> {
    let hundredths = || {
        let number = value.strip_suffix('%')?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let fraction = fraction.trim_end_matches('0');
        (fraction.len() <= 2).then(|| format!("{whole}{fraction:0<2}").parse().ok())?
    };
    (hundredths().map(Share).filter(|share| (Share(1)..=Share::WHOLE).contains(share)))
        .ok_or("`kv_share=` must be from 0.01% to 100%, with at most two decimals and its % sign")
}

fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.chars().all(|letter| letter.is_alphanumeric() || "-_.@/+".contains(letter))
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    fn hashed(secret: &str) -> String {
        format!("sha256:{}", hex::encode(Digest::of(secret.as_bytes()).0))
    }

    #[test]
    fn files_as_people_save_them_give_the_same_keys() {
        let clean = format!(
            "# keys\nann one id=a running=4 kv_share=12.5%\nann {} running=2 # new\n\nbo b64==\n",
            hashed("two")
        );
        let limits = TenantLimits { running: Some(2), queued: None, kv_share: Some(Share(1_250)) };
        let ann = Tenant { name: "ann".into(), limits };
        for file in [
            clean.clone(),
            format!("\u{feff}{}", clean.replace('\n', " \r\n")),
            clean.replace('\n', "\r"),
            clean.replace(' ', "\t").trim_end().into(),
            clean.replace(' ', "\u{a0} ").replace("12.5", "12.500"),
            clean.replace(&hashed("two"), &hashed("two").to_uppercase()),
        ] {
            let keys = Keys::parse(file.as_bytes()).unwrap();
            assert_eq!(keys.find(b"one"), Some(&Key { tenant: ann.clone(), id: "a".into() }));
            assert_eq!(keys.find(b"two").unwrap().tenant, ann);
            assert_eq!(keys.find(b"b64==").unwrap().tenant, Tenant::named("bo"));
            for wrong in ["", "on", "one ", "ONE", "ann", &hashed("two")] {
                assert_eq!(keys.find(wrong.as_bytes()), None);
            }
        }
    }

    #[test]
    fn a_wrong_line_is_named_and_never_quoted() {
        for (line, cause) in [
            ("MARK", "a tenant, a space and a secret"),
            ("MARK, x", "the tenant's name"),
            ("Tenant Secret", "heading"),
            ("ann MARK#1", "holds `#`"),
            ("ann \"MARK\"", "no quotes"),
            ("ann “MARK”", "ASCII"),
            ("ann id=MARK", "the secret is missing"),
            ("ann sha256:MARK", "64 hex digits"),
            (&format!("ann {}", hashed("")), "empty secret"),
            ("ann first", "line 1 has the same secret"),
            ("ann x MARK=1", "word 3 is none of"),
            ("ann x running=MARK", "whole number"),
            ("ann x running=0", "1 or more"),
            ("ann x queued=-1", "0 or more"),
            ("ann x id=a id=MARK", "twice"),
            ("ann x kv_share=0.5", "% sign"),
            ("ann x kv_share=100.01%", "to 100%"),
            ("ann x kv_share=1.005%", "two decimals"),
        ] {
            let error =
                Keys::parse(format!("bo first\r\n{line}").as_bytes()).err().unwrap().to_string();
            assert!(error.starts_with("line 2: ") && error.contains(cause), "{line}: {error}");
            assert!(!error.contains("MARK"), "{error}");
        }
        assert_eq!(Keys::parse(b" \n").err(), Some(KeysError::Empty));
        assert_eq!(Keys::parse(b"a\0 \0b\0").err(), Some(KeysError::Encoding));
        assert_eq!(Keys::parse(b"# ann revoked").unwrap().count(), 0);
    }

    #[test]
    fn a_client_gets_one_plain_secret_for_each_tenant() {
        let file = format!("ann {}\nbo b\nann a\nbo c\n", hashed("x"));
        let found = secrets(file.as_bytes()).unwrap();
        let found: Vec<_> =
            found.iter().map(|(who, key)| (&*who.name, key.expose_secret())).collect();
        assert_eq!(found, [("bo", "b"), ("ann", "a")]);
    }
}
