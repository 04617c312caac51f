//! `strftime_now`, in UTC and in English.

use std::time::{SystemTime, UNIX_EPOCH};

use minijinja::{Error, ErrorKind};

const DAYS: [&str; 7] =
    ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];
const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

pub(super) fn strftime_now(format: &str) -> Result<String, Error> {
    let seconds = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs());
    strftime(format, seconds).ok_or_else(|| {
        Error::new(ErrorKind::InvalidOperation, format!("strftime_now cannot format {format:?}"))
    })
}

fn strftime(format: &str, unix_seconds: u64) -> Option<String> {
    let (days, seconds) = (unix_seconds / 86_400, unix_seconds % 86_400);
    let (year, month, day) = date(days);
    let (weekday, hour) = (DAYS[(days % 7) as usize], seconds / 3_600);

    let (mut out, mut rest) = (String::new(), format);
    while let Some((literal, directive)) = rest.split_once('%') {
        let unpadded = directive.strip_prefix('-');
        let (letter, after) = unpadded.unwrap_or(directive).split_at_checked(1)?;
        let number = |n: u64| if unpadded.is_some() { n.to_string() } else { format!("{n:02}") };
        out += literal;
        out += &match letter {
            "Y" => number(year),
            "y" => number(year % 100),
            "m" => number(month as u64 + 1),
            "d" => number(day),
            "e" => format!("{day:2}"),
            "H" => number(hour),
            "I" => number((hour + 11) % 12 + 1),
            "M" => number(seconds / 60 % 60),
            "S" => number(seconds % 60),
            "p" => if hour < 12 { "AM" } else { "PM" }.into(),
            "B" => MONTHS[month].into(),
            "b" => MONTHS[month][..3].into(),
            "A" => weekday.into(),
            "a" => weekday[..3].into(),
            "F" => strftime("%Y-%m-%d", unix_seconds)?,
            "T" => strftime("%H:%M:%S", unix_seconds)?,
            "%" => "%".into(),
            _ => return None,
        };
        rest = after;
    }
    Some(out + rest)
}

/// The year, the month from zero and the day from one.
fn date(mut days: u64) -> (u64, usize, u64) {
    let (mut year, mut month) = (1970_u64, 0);
    loop {
        let leap =
            year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        if days < length {
            return (year, month, days + 1);
        }
        days -= length;
        (year, month) = if month == 11 { (year + 1, 0) } else { (year, month + 1) };
    }
}

#[cfg(test)]
mod tests {
    use super::strftime;

    #[test]
    fn dates_are_formatted_as_c_formats_them() {
        let leap_day = 1_709_211_845;
        assert_eq!(strftime("%a %d %b %Y, %T", leap_day).unwrap(), "Thu 29 Feb 2024, 13:04:05");
        assert_eq!(strftime("%B %-d %I%p %%", leap_day + 86_400).unwrap(), "March 1 01PM %");
        assert_eq!(strftime("%F", 0).unwrap(), "1970-01-01");
        assert_eq!((strftime("%Q", 0), strftime("%", 0), strftime("%é", 0)), (None, None, None));
    }
}
