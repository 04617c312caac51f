//! `strftime_now`, in UTC and in English.

use jiff::Timestamp;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use jiff::tz::Offset;
use minijinja::{Error, ErrorKind};

pub(super) fn strftime_now(format: &str) -> Result<String, Error> {
    strftime(format, Timestamp::now()).ok_or_else(|| {
        Error::new(ErrorKind::InvalidOperation, format!("strftime_now cannot format {format:?}"))
    })
}

fn strftime(format: &str, time: Timestamp) -> Option<String> {
    let as_in_c = Config::new().custom(PosixCustom::new());
    BrokenDownTime::from(Offset::UTC.to_datetime(time)).to_string_with_config(&as_in_c, format).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn dates_are_formatted_as_c_formats_them() {
        let strftime =
            |format, second| super::strftime(format, jiff::Timestamp::from_second(second).unwrap());
        let leap_day = 1_709_211_845;
        assert_eq!(strftime("%a %d %b %Y, %T", leap_day).unwrap(), "Thu 29 Feb 2024, 13:04:05");
        assert_eq!(strftime("%B %-d %I%p %%", leap_day + 86_400).unwrap(), "March 1 01PM %");
        assert_eq!(strftime("%F|%e|%y|%A|%x", 0).unwrap(), "1970-01-01| 1|70|Thursday|01/01/70");
        assert_eq!((strftime("%Q", 0), strftime("%", 0), strftime("%é", 0)), (None, None, None));
    }
}
