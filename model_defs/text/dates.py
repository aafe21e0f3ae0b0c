"""Dates, days of the week and times of day, in English."""

from functools import partial
from typing import Any

from antiphon.model_defs.text.grammar import Read
from antiphon.model_defs.text.rules import Rules, any_of, rules, table
from antiphon.model_defs.text.units import NOT_COUNTED

MONTHS = table(
    "Jan January, Feb February, Mar March, Apr April, May May, Jun June, Jul July, Aug August, Sep September,"
    "Sept September, Oct October, Nov November, Dec December"
)
_WEEKDAYS = table(
    "Mon Monday, Tue Tuesday, Tues Tuesday, Wed Wednesday, Thu Thursday, Thur Thursday, Thurs Thursday, Fri Friday,"
    "Sat Saturday, Sun Sunday"
)
_NAMES = MONTHS | _WEEKDAYS
_MONTH_NAME = any_of({*MONTHS, *MONTHS.values()})
_WEEKDAY = any_of({*_WEEKDAYS, *_WEEKDAYS.values()})

_DAY = r"(?:3[01]|[12][0-9]|0?[1-9])"
_MONTH = r"(?:1[0-2]|0?[1-9])"
_YEAR = r"(?:1[5-9]|20)[0-9]{2}"
_START, _END = r"(?<![\w/.:$£€]|\w-)", r"(?![\w/%]|[-.,:]\d)"
_DATE = (
    rf"(?:{_YEAR}(?P<mark>[-/]){_MONTH}(?P=mark){_DAY}"
    rf"|(?:{_MONTH}(?P<mark>[-/]){_DAY}|{_DAY}(?P<mark>[-/.]){_MONTH})(?P=mark){_YEAR}"
    rf"|(?:{_MONTH}/{_DAY}|{_DAY}/{_MONTH})/[0-9]{{2}})"
)
_HOUR = r"(?:2[0-4]|[01]?[0-9])"
_MERIDIEM = r"(?: ?(?P<half>[AaPp])(?:[Mm]\b|\.[Mm]\b(?:\.(?!\W*$))?))"
_TIME = rf"{_HOUR}(?::[0-5][0-9]{_MERIDIEM}?|{_MERIDIEM})"
_TO = r" ?[-\u2013\u2014] ?"


def date_rules(read: Read) -> Rules:
    return rules(
        (rf"(?<={_YEAR}-\d\d-\d\d)T(\d\d:\d\d(?::\d\d)?)(Z\b)?", lambda m: f" at {m[1]}{' UTC' if m[2] else ''}"),
        (rf"{_START}({_DATE}){_TO}(?={_DATE})", r"\1 to "),
        (rf"(?P<article>\b[Tt]he )?{_START}(?P<date>{_DATE}){_END}", partial(_numeric_date, read)),
        (
            rf"(?<=\b(?i:on|due|until|since|dated|{_WEEKDAY},?) )({_MONTH})/({_DAY}){_END}"
            r"(?! (?!(?:at|and|or|in)\b)\p{Ll})",  # but "on 1/2 cup"
            lambda match: f"{_month_name(match[1])} {match[2]}",
        ),
        (rf"\b(?P<from>{_WEEKDAY})\.?{_TO}(?P<to>{_WEEKDAY})\b", _name_range),
        (rf"\b(?P<from>{_MONTH_NAME})\.?{_TO}(?P<to>{_MONTH_NAME})\b", _name_range),
        # "Sun", "Sat" and "Jan" are also words and names, so they need a date, a time or another day beside them.
        (
            rf"\b(?:Tues?|Thu(?:rs?)?|Fri)\b(?! \p{{Lu}}\p{{Ll}})|(?<=\b{_WEEKDAY}(?:,| and| or| to| &) ){_WEEKDAY}\b"
            rf"|\b{_WEEKDAY}\b(?=[.,:]* (?:{_TIME}|{_HOUR}-\d|{_MONTH_NAME}\.? \d|{_DAY} {_MONTH_NAME}\b"
            rf"|(?:and |or |to |& )?{_WEEKDAY}\b))",
            lambda match: _NAMES.get(match[0], match[0]),
        ),
        (
            rf"\b(?P<month>{_MONTH_NAME})\.? (?P<day>{_DAY})(?:st|nd|rd|th)?"
            rf"(?:{_TO}(?P<last>{_DAY})(?:st|nd|rd|th)?(?! ?[AaPp]\.?[Mm]))?"
            rf"{_END}(?:,? (?P<year>{_YEAR}){_END}|{NOT_COUNTED})",
            partial(_written_date, read),
        ),
        (rf"(?<=\b{_MONTH_NAME},? ){_YEAR}{_END}", lambda match: read(match[0])),
        (rf"{_START}(?P<from>{_TIME}){_TO}(?={_HOUR}\b|{_TIME})", r"\g<from> to "),
        (rf"{_START}(?P<from>{_HOUR}){_TO}(?={_TIME})", r"\g<from> to "),
        (rf"{_START}({_HOUR}:[0-5][0-9]):00{_END}", r"\1"),
        (
            rf"{_START}(?=\d\d?[: AaPp])(?P<hour>{_HOUR})(?::(?P<minute>[0-5][0-9]))?{_MERIDIEM}?{_END}",
            partial(_time, read),
        ),
    )


def ordinal(number: int) -> str:
    return f"{number}{'th' if number % 100 in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def _month_name(number: str) -> str:
    return list(dict.fromkeys(MONTHS.values()))[int(number) - 1]


def _name_range(match: Any) -> str:
    return " to ".join(_NAMES.get(name, name) for name in match.group("from", "to"))


def _numeric_date(read: Read, match: Any) -> str:
    date = match["date"]
    if not match["mark"]:  # the grammar takes a short year for a divisor
        date = f"{date[:-2]}{20 if date[-2:] < '50' else 19}{date[-2:]}"
    reading = read(date if date[:4].isdigit() else date.replace("-", "/"))
    return f"{match['article']}{reading.removeprefix('the ')}" if match["article"] else reading


def _written_date(read: Read, match: Any) -> str:
    """Keeps the order of the words, which the grammar would change: "the March 14 meeting"."""
    days = " to ".join(ordinal(int(day)) for day in match.group("day", "last") if day)
    year = f", {read(match['year'])}" if match["year"] else ""
    return f"{MONTHS.get(match['month'], match['month'])} {days}{year}"


def _time(read: Read, match: Any) -> str:
    hour, minute = int(match["hour"]), match["minute"]
    half = f" {match['half'].upper()}M" if match["half"] else ""
    if not minute:
        return f"{hour}{half}" if half else str(match[0])
    if minute == "00" and not 1 <= hour <= 12:
        return f"{hour} hundred" if hour % 24 else "midnight"
    clock = f"{hour}:{minute}{half}"
    return read(clock) if minute < "10" else clock  # espeak reads the rest well
