import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/campaign_counts.py"


def test_the_campaign_counts_example_runs(cluster, monkeypatch, capsys):
    monkeypatch.setenv("QUORLITE_URL", cluster.url)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    summary, *minutes = capsys.readouterr().out.splitlines()
    assert summary == "1200 events in 36 groups; same as the query: True"
    assert [line.partition(":")[0] for line in minutes] == ["minute 0", "minute 1", "minute 2"]
