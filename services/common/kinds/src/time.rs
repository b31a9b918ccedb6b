//! Times and durations, between the API, Kubernetes objects and people.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer};

/// Far beyond any use, and small enough that no sum of times overflows.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// `90s`, `1m30s`, `1.5h`, `0`, in any letter case.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // Lower case first: to humantime, `1M` is a month.
    match humantime::parse_duration(&text.trim().to_lowercase()) {
        Ok(duration) if duration <= LONGEST => Ok(duration),
        Ok(_) => Err(format!("{text:?} is longer than ten years")),
        Err(_) => Err(format!(
            "{text:?} is not a duration such as 90s, 1m30s or 2h"
        )),
    }
}

/// Two units at most, as kubectl shows ages: `45s`, `3m20s`, `2h5m`, `4d1h`.
pub fn brief(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let (major, minor) = match seconds {
        0..60 => ((seconds, "s"), (0, "")),
        60..3600 => ((seconds / 60, "m"), (seconds % 60, "s")),
        3600..86400 => ((seconds / 3600, "h"), (seconds / 60 % 60, "m")),
        _ => ((seconds / 86400, "d"), (seconds / 3600 % 24, "h")),
    };
    match minor {
        (0, _) => format!("{}{}", major.0, major.1),
        _ => format!("{}{}{}{}", major.0, major.1, minor.0, minor.1),
    }
}

/// With every unit, so that `parse_duration` reads it back unchanged: `1h30m15s`.
pub fn exact(duration: Duration) -> String {
    humantime::format_duration(duration)
        .to_string()
        .replace(' ', "")
}

/// `2026-01-01 03:00:00Z`.
pub fn moment(time: Timestamp) -> String {
    time.strftime("%F %TZ").to_string()
}

/// Zero if `since` is in the future.
pub fn elapsed(since: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(since).try_into().unwrap_or_default()
}

pub fn earlier(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_sub(by).unwrap_or(Timestamp::MIN)
}

pub fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

pub fn to_proto(time: Timestamp) -> offramp::Timestamp {
    offramp::Timestamp {
        seconds: time.as_second(),
        nanos: time.subsec_nanosecond(),
    }
}

/// None if it is out of range.
pub fn from_proto(time: offramp::Timestamp) -> Option<Timestamp> {
    Timestamp::new(time.seconds, time.nanos).ok()
}

/// For serde. The API server takes times that jiff cannot hold, such as `9999-12-31T23:59:59Z`.
pub fn none_if_out_of_range<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Timestamp>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    Ok(text.and_then(|text| text.parse().ok()))
}

/// None if it is negative or absurdly long.
pub fn duration_from_proto(duration: offramp::Duration) -> Option<Duration> {
    let seconds = Duration::from_secs(duration.seconds.try_into().ok()?);
    Some(seconds.saturating_add(Duration::from_nanos(duration.nanos.try_into().ok()?)))
        .filter(|sum| *sum <= LONGEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_work() {
        for (text, seconds) in [
            ("90s", 90),
            ("1m30s", 90),
            ("1M30S", 90),
            (" 1.5h ", 5400),
            ("0", 0),
            ("0s", 0),
        ] {
            assert_eq!(
                parse_duration(text),
                Ok(Duration::from_secs(seconds)),
                "{text}"
            );
        }
        for text in ["", "soon", "-5s", "90", "99999999h"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn ages_have_at_most_two_units() {
        for (seconds, text) in [
            (0, "0s"),
            (120, "2m"),
            (200, "3m20s"),
            (7530, "2h5m"),
            (349_200, "4d1h"),
        ] {
            assert_eq!(brief(Duration::from_secs(seconds)), text);
        }
    }
}
