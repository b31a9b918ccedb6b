//! The times at which a drain may begin: `Mon-Fri 22:00-06:00 Europe/Berlin; Sat-Sun Europe/Berlin`.
//!
//! A window is days, then hours, then a time zone, and any of them may be left out. The days are those on
//! which it opens, so one that crosses midnight closes on the day after. Hours are what the zone's clocks show.

use jiff::civil::{Date, Time, Weekday};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan, Zoned};

const MAX_WINDOW_BYTES: usize = 1024;
const EXAMPLE: &str = "write a window as Mon-Fri 22:00-06:00 Europe/Berlin";
const DAYS: [(&str, Weekday); 7] = [
    ("mondays", Weekday::Monday),
    ("tuesdays", Weekday::Tuesday),
    ("wednesdays", Weekday::Wednesday),
    ("thursdays", Weekday::Thursday),
    ("fridays", Weekday::Friday),
    ("saturdays", Weekday::Saturday),
    ("sundays", Weekday::Sunday),
];

#[derive(Clone, Debug)]
pub struct Windows(Vec<Window>);

#[derive(Clone, Debug, Default)]
struct Window {
    /// Empty means every day.
    days: Vec<Weekday>,
    /// Empty means the whole day.
    hours: Vec<Hours>,
    zone: Option<TimeZone>,
}

/// If `close` is not later than `open`, it is on the next day.
#[derive(Clone, Copy, Debug, Default)]
struct Hours {
    open: Time,
    close: Time,
}

enum Word {
    Days(Vec<Weekday>),
    Hours(Hours),
    Zone(TimeZone),
}

impl Windows {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_WINDOW_BYTES {
            return Err(format!("it is longer than {MAX_WINDOW_BYTES} bytes"));
        }
        let mut windows = Vec::new();
        for item in text.split([';', '\n']) {
            windows.extend(parse_item(item)?);
        }
        if windows.is_empty() {
            return Err(format!("it is empty; {EXAMPLE}"));
        }
        if !windows.iter().all(Window::names_a_time) {
            return Err(format!(
                "{text:?} has a time zone with no days or hours before it; {EXAMPLE}"
            ));
        }
        // A list often names its zone only once, mostly at the end. So a window with no zone takes the next one that
        // is named, or else the last.
        let mut zone = windows.iter().rev().find_map(|window| window.zone.clone());
        for window in windows.iter_mut().rev() {
            zone = window.zone.take().or(zone);
            window.zone.clone_from(&zone);
        }
        Ok(Self(windows))
    }

    pub fn is_open(&self, now: Timestamp) -> bool {
        self.around(now, 0)
            .any(|(open, close)| open.timestamp() <= now && now < close.timestamp())
    }

    /// For people, about the windows called `name`.
    pub fn describe_if_closed(&self, name: &str, now: Timestamp) -> Option<String> {
        if self.is_open(now) {
            return None;
        }
        let until = self
            .next_opening(now)
            .map(|it| it.strftime(" until %a %F %H:%M %Q").to_string());
        Some(format!("{name} is closed{}", until.unwrap_or_default()))
    }

    /// The first opening after `now`, in its window's zone.
    pub fn next_opening(&self, now: Timestamp) -> Option<Zoned> {
        // Daylight saving can swallow a short window, which then opens a week later.
        self.around(now, 15)
            .filter(|(open, close)| open.timestamp() > now && open < close)
            .map(|(open, _)| open)
            .min()
    }

    /// Each opening and its closing, from yesterday to `days_ahead` days from now.
    fn around(&self, now: Timestamp, days_ahead: i64) -> impl Iterator<Item = (Zoned, Zoned)> {
        self.0.iter().flat_map(move |window| {
            let today = now.to_zoned(window.zone()).date();
            (-1..=days_ahead)
                .filter_map(move |days| today.checked_add(days.days()).ok())
                .flat_map(|date| window.on(date))
        })
    }
}

impl Window {
    fn names_a_time(&self) -> bool {
        !self.days.is_empty() || !self.hours.is_empty()
    }

    fn zone(&self) -> TimeZone {
        self.zone.clone().unwrap_or(TimeZone::UTC)
    }

    fn on(&self, date: Date) -> Vec<(Zoned, Zoned)> {
        if !self.days.is_empty() && !self.days.contains(&date.weekday()) {
            return Vec::new();
        }
        let whole_day = [Hours::default()];
        let hours = if self.hours.is_empty() {
            &whole_day[..]
        } else {
            &self.hours[..]
        };
        let period = |hours: &Hours| {
            let closing_date = if hours.close > hours.open {
                date
            } else {
                date.tomorrow().ok()?
            };
            let open = date.to_datetime(hours.open).to_zoned(self.zone());
            let close = closing_date.to_datetime(hours.close).to_zoned(self.zone());
            open.ok().zip(close.ok())
        };
        hours.iter().filter_map(period).collect()
    }
}

/// Parses the text between two semicolons or line breaks, which may hold several windows. A comma may separate days,
/// hours or whole windows, so it marks no boundary. A window ends after its zone, or where days follow hours.
fn parse_item(item: &str) -> Result<Vec<Window>, String> {
    let item = item.replace(['\u{2013}', '\u{2014}'], "-");
    let item = item.split('-').map(str::trim).collect::<Vec<_>>().join("-");
    let words = item.split(|c: char| c == ',' || c.is_whitespace());

    let mut windows: Vec<Window> = Vec::new();
    for text in words.filter(|text| !text.is_empty()) {
        let word = parse_word(text).ok_or_else(|| {
            format!("{text:?} is not a day, a clear range of hours or a time zone; {EXAMPLE}")
        })?;
        let goes_on = |last: &mut Window| {
            last.zone.is_none() && (last.hours.is_empty() || !matches!(word, Word::Days(_)))
        };
        let mut window = windows.pop_if(goes_on).unwrap_or_default();
        match word {
            Word::Days(days) => window.days.extend(days),
            Word::Hours(hours) => window.hours.push(hours),
            Word::Zone(zone) => window.zone = Some(zone),
        }
        windows.push(window);
    }
    // "22:00-06:00 Mon-Fri" would otherwise mean every night, and all day from Monday to Friday.
    let has_days_after_hours = windows
        .windows(2)
        .any(|pair| pair[0].days.is_empty() && pair[0].zone.is_none());
    if has_days_after_hours {
        return Err(format!("{item:?} has its days after its hours; {EXAMPLE}"));
    }
    Ok(windows)
}

fn parse_word(text: &str) -> Option<Word> {
    let lower_case = text.to_lowercase();
    if let Some(days) = parse_days(&lower_case) {
        return Some(Word::Days(days));
    }
    if let Some(hours) = parse_hours(&lower_case) {
        return Some(Word::Hours(hours));
    }
    let zone = TimeZone::get(text).ok().filter(|zone| !zone.is_unknown());
    zone.map(Word::Zone)
}

fn parse_days(text: &str) -> Option<Vec<Weekday>> {
    let (first, last) = match text {
        "daily" => ("mon", "sun"),
        "weekdays" => ("mon", "fri"),
        "weekend" | "weekends" => ("sat", "sun"),
        _ => text.split_once('-').unwrap_or((text, text)),
    };
    let day = |start: &str| {
        let found = DAYS.iter().find(|(name, _)| name.starts_with(start));
        found.filter(|_| start.len() >= 2).map(|(_, day)| *day)
    };
    let (first, last) = (day(first)?, day(last)?);
    let count = usize::from(last.since(first).unsigned_abs()) + 1;
    Some(first.cycle_forward().take(count).collect())
}

/// A range that could be read in two ways is refused, because the wrong one may open the whole working day:
/// `8-10pm`, `9-5`, and `24:00-06:00`, which may mean either end of its day.
fn parse_hours(text: &str) -> Option<Hours> {
    let (open_text, close_text) = text.split_once('-')?;
    let (open, close) = (parse_time(open_text)?, parse_time(close_text)?);
    let is_twelve_hour = |time: &str| time.ends_with('m');
    let mixes_clocks = is_twelve_hour(open_text) != is_twelve_hour(close_text);
    // A leading zero says that a time is of the 24-hour clock.
    let is_close_ambiguous =
        close.hour() > 0 && !is_twelve_hour(close_text) && !close_text.starts_with('0');
    // `9-5` is then either a night that ends at 05:00, or a day that ends at 17:00.
    let may_mean_afternoon = is_close_ambiguous && close <= open && open.hour() <= 12;
    let opens_at_day_end = open_text.starts_with("24");
    (!mixes_clocks && !may_mean_afternoon && !opens_at_day_end).then_some(Hours { open, close })
}

/// `22:00`, `9:30`, `22`, `24:00`, `10pm`, `9:30am`.
fn parse_time(text: &str) -> Option<Time> {
    if matches!(text, "24" | "24:00") {
        return Some(Time::midnight());
    }
    ["%H:%M", "%H", "%I:%M%P", "%I%P"]
        .iter()
        .find_map(|format| Time::strptime(format, text).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NIGHTS: &str = "Mon-Fri 22:00-06:00 Europe/Berlin";

    fn is_open(windows: &str, time: &str) -> bool {
        Windows::parse(windows)
            .unwrap()
            .is_open(time.parse().unwrap())
    }

    fn next_opening(windows: &str, time: &str) -> String {
        let opening = Windows::parse(windows)
            .unwrap()
            .next_opening(time.parse().unwrap());
        opening.unwrap().timestamp().to_string()
    }

    // 5 January 2026 is a Monday.
    #[test]
    fn a_window_that_crosses_midnight_belongs_to_the_day_on_which_it_opens() {
        for (time, expected) in [
            ("2026-01-05T03:00+01", false),
            ("2026-01-05T21:59:59+01", false),
            ("2026-01-05T22:00+01", true),
            ("2026-01-06T05:59:59+01", true),
            ("2026-01-06T06:00+01", false),
            ("2026-01-10T03:00+01", true),
            ("2026-01-10T23:00+01", false),
        ] {
            assert_eq!(is_open(NIGHTS, time), expected, "{time}");
        }
        let saturday = "2026-01-10T12:00Z";
        assert_eq!(next_opening(NIGHTS, saturday), "2026-01-12T21:00:00Z");
    }

    // Berlin's clocks go from 02:00 to 03:00 on 29 March 2026, and from 03:00 to 02:00 on 25 October.
    #[test]
    fn a_window_follows_daylight_saving() {
        let before_the_change = "2026-03-28T12:00Z";
        assert_eq!(
            next_opening(NIGHTS, before_the_change),
            "2026-03-30T20:00:00Z"
        );
        let saturday_night = "Sat 22:00-06:00 Europe/Berlin";
        assert!(is_open(saturday_night, "2026-03-29T03:59Z"));
        assert!(!is_open(saturday_night, "2026-03-29T04:00Z"));
        assert!(is_open(saturday_night, "2026-10-25T04:59Z"));
        assert!(!is_open(saturday_night, "2026-10-25T05:00Z"));
        assert_eq!(
            next_opening("Sun 02:00-03:00 Europe/Berlin", before_the_change),
            "2026-04-05T00:00:00Z"
        );
    }

    #[test]
    fn ordinary_spellings_and_lists_mean_the_same() {
        let open_hours = |text: &str| {
            let windows = Windows::parse(text).unwrap();
            let monday: Timestamp = "2026-01-05T00:00Z".parse().unwrap();
            let hours = (0..7 * 24).filter(|hour| windows.is_open(monday + hour.hours()));
            hours.collect::<Vec<i64>>()
        };
        for (plain, others) in [
            (
                NIGHTS,
                &[
                    " monday - FRIDAY  22:00 \u{2013} 6:00  europe/berlin\r\n",
                    "weekdays 10pm-6am Europe/Berlin",
                    "Mo,Tues, wed,Thurs,fri 21-05",
                    "Mon-Wed 22:00-06:00, Thu-Fri 22:00-06:00 Europe/Berlin",
                    "Mon-Wed 22:00-06:00 Europe/Berlin\nThu-Fri 22:00-06:00",
                    "Mon-Wed 21:00-05:00 UTC; Thu-Fri 22:00-06:00 Europe/Berlin;",
                ][..],
            ),
            (
                "Sat-Mon 00:00-24:00 UTC",
                &["weekends, Mon", "Sat,Sun,Mon 00:00-12:00,12:00-00:00"],
            ),
            ("Mon-Sun 09:00-10:00 UTC", &["9:00-10:00", "daily 9am-10am"]),
        ] {
            assert!(!open_hours(plain).is_empty());
            for other in others {
                assert_eq!(open_hours(other), open_hours(plain), "{other:?}");
            }
        }
    }

    #[test]
    fn a_mistake_is_quoted() {
        for (text, named) in [
            ("", "empty"),
            ("Mon-Fry 22:00-06:00", "Mon-Fry"),
            ("Mon 22:00", "22:00"),
            ("8-10pm", "8-10pm"),
            ("Mon-Fri 9-5", "9-5"),
            ("Mon-Fri 9:00-2:00", "9:00-2:00"),
            ("Fri 24:00-06:00", "24:00-06:00"),
            (
                "22:00-06:00 Mon-Fri, 10:00-12:00 Sat-Sun",
                "days after its hours",
            ),
            ("Mon 22:00-25:00", "22:00-25:00"),
            ("Mon 22:00-06:00 Europe/Berln", "Europe/Berln"),
            ("Mon 22:00-06:00 ../../etc/passwd", "passwd"),
            ("Europe/Berlin Mon 22:00-06:00", "no days or hours"),
            ("22:00-06:00 Mon-Fri", "days after its hours"),
            (&"Mon,".repeat(300), "1024 bytes"),
        ] {
            let error = Windows::parse(text).unwrap_err();
            assert!(error.contains(named), "{text:?}: {error}");
        }
    }
}
