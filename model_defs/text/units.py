"""The names of units of measure, in English."""

from functools import partial
from typing import Any

from antiphon.model_defs.text.grammar import Read
from antiphon.model_defs.text.rules import Rules, any_of, rules, table

_IN_GRAMMAR = (
    "km cm mm nm μm mi yd ft km² cm² m² m³ ha kg g mg lb lbs oz ml mph rpm kW MW GW hp mV °C °F ms min h "
    "KB MB GB TB kbps Mbps Hz MHz GHz"
)
# wetext lacks or misreads these. The plural's "s" goes at the "+", or else at the end.
_NAMES = table(
    "m meter, ft² square foot, kph kilometer+ per hour, kmh kilometer+ per hour, kn knot, mpg mile+ per gallon,"
    "mcg microgram, μg microgram, kgs kilogram, L liter, l liter, mL milliliter, dL deciliter, dl deciliter,"
    "cl centiliter, tsp teaspoon, tbsp tablespoon, Tbsp tablespoon, gal gallon, qt quart, Wh watt hour,"
    "kWh kilowatt hour, kwh kilowatt hour, MWh megawatt hour, GWh gigawatt hour, TWh terawatt hour, W watt,"
    "mW milliwatt, J joule, kJ kilojoule, MJ megajoule, cal calorie, kcal kilocalorie, V volt, kV kilovolt,"
    "mA milliamp, mAh milliamp hour, psi pound+ per square inch, kPa kilopascal, dB decibel, kB kilobyte,"
    "Gbps gigabit+ per second, bpm beat+ per minute, hr hour, hrs hour, mins minute, sec second, secs second"
) | {"fl oz": "fluid ounce", "fl. oz": "fluid ounce", "sq ft": "square foot", "sq mi": "square mile"}
_ONLY_AFTER_PER = table("s second, d day, day day, wk week, week week, mo month, month month, yr year, year year")

UNIT = any_of([*_IN_GRAMMAR.split(), *_NAMES])
PER = rf"/(?P<per>{UNIT}|{any_of(_ONLY_AFTER_PER)}|hour|minute|second|night|person)(?!\w)"

_PLURAL = r"(?!(?:is|was|has|as|this|its|plus|unless|thanks|always|\w+(?:ire|ain|rive|work|ear|eed)s)\b)\p{Ll}+s"
# After a number: it does not count or measure the next word.
NOT_COUNTED = rf"(?! (?:{UNIT}|{_PLURAL}|people|men|women|children|feet|percent|[mb]illion|yen)\b)"


def unit_rules(read: Read) -> Rules:
    return rules(
        (r"(?<=\d ?)\u00b5(?=[gm]\b)", "μ"),
        (r"(?<=\d) ?[°º] ?(?=[CF]\b)", "°"),
        (r"(?<=\d degrees? )[CF]\b", lambda match: "Celsius" if match[0] == "C" else "Fahrenheit"),
        (r"(?<![\w.])(\d)['\u2032] ?(\d\d?)(?:[\"\u2033]|'')", r"\1 foot \2"),
        (
            # Not the 5L of "Seat 5L", the W of "12 W 34th St", or the m of "5m users", which may mean a million.
            r"(?<![\w.,$£€]|\b(?i:seat|apartment|apt\.?|unit|room|gate|row|suite|flat) )(?P<article>\b[Aa]n? )?"
            r"(?P<number>(?:\d+ )?\d+/\d+|\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?!m\b(?!/)| [WVLJ]\.? [\d\p{Lu}])"
            rf"(?P<joint>[ -]?)(?P<unit>{UNIT})(?:{PER})?(?![\w'\u2019&]|[-.]\p{{Lu}})(?:\.(?= \p{{Ll}}))?",
            partial(_measure, read),
        ),
    )


def unit_name(read: Read, unit: str, plural: bool = False) -> str:
    if name := _NAMES.get(unit) or _ONLY_AFTER_PER.get(unit):
        if not plural:
            return name.replace("+", "")
        return name.replace("+", "s") if "+" in name else f"{name}s".replace("foots", "feet")
    # The number is left to espeak, which reads any, and so the grammar is asked about each unit only twice.
    return read(f"{1 + plural} {unit}").partition(" ")[2]


def _measure(read: Read, match: Any) -> str:
    number, article = match["number"], match["article"] or ""
    is_part = "/" in number and " " not in number
    is_adjective = article or match["joint"] == "-"  # "a 5 kilogram bag"
    name = unit_name(read, match["unit"], plural=not (is_adjective or is_part or number == "1"))
    return f"{article}{number} {name}" + (f" per {unit_name(read, match['per'])}" if match["per"] else "")
