from antiphon.model_defs.text.captions import Captions
from antiphon.scheduler.events import Text


def test_each_word_is_given_once_when_it_has_been_said():
    captions = Captions()
    captions.add(Text("One two three."), 0)
    captions.add(Text(" Four five."), 1.4)
    assert captions.until(0.75) == "One two"
    assert [captions.take(seconds) for seconds in (0.2, 0.3, 1.39, 1.4)] == ["", "One", " two", " three."]
    captions.end = 2.5
    assert [captions.take(seconds) for seconds in (1.9, 2.5, 9)] == [" Four", " five.", ""]


def test_phrases_of_a_stated_length_do_not_depend_on_how_much_audio_has_come():
    captions = Captions()
    captions.add(Text("One two.", seconds=1), 0)
    captions.add(Text(" Three four five.", seconds=4), 0.9)  # a resampler still holds the rest
    captions.end = 3  # it was cancelled
    assert [captions.until(seconds) for seconds in (0.95, 1, 3)] == ["One", "One two.", "One two. Three"]
