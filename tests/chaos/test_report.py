import re
from types import SimpleNamespace

from quorlite.chaos.real.report import COLOURS, HEIGHT, page
from quorlite.chaos.real.run import RunRecord, RunSettings


def lines_of(text, series):
    found = re.findall(f'<polyline stroke="{COLOURS[series]}" points="(.*?)"', text)
    return [[tuple(map(float, point.split(","))) for point in line.split()] for line in found]


def test_the_charts_show_only_what_was_measured():
    spans = [(0, 0.1), (0.2, 0.3), (0, 20), (0, 40)]
    history = [SimpleNamespace(outcome="committed", began=b, ended=e) for b, e in spans]
    drill = SimpleNamespace(fault="partition", nodes=["n1"], began=45, ended=60)
    text = page(RunRecord(RunSettings(40, 3, 1), history, [drill], None))

    _, [(_, slow), _], [(last_commit, slower), _] = lines_of(text, "median")
    assert 0 < slower < slow < HEIGHT
    [rate] = lines_of(text, "committed")
    assert rate[-1][0] == last_commit
    assert "The clients stop at 40 s" in text
