import runpy

from tests.helpers import ROOT


def test_parts_run_one_by_one_fill_one_report_and_a_failure_is_not_hidden(tmp_path, monkeypatch):
    main = runpy.run_path(str(ROOT / "benchmarks" / "gpu_check.py"))["main"]
    programs = {"good": "print(6 * 7)", "bad": "exit(3)", "endless": "while 1: pass", "other": ""}
    monkeypatch.setitem(main.__globals__, "PARTS", {name: [f"-c '{text}'"] * 2 for name, text in programs.items()})

    def check(*parts):
        monkeypatch.setattr("sys.argv", ["gpu_check.py", *parts, "--folder", str(tmp_path)])
        return main()

    assert (check("bad", "good"), check("good")) == (1, 0)
    monkeypatch.setitem(main.__globals__, "LIMIT_SECONDS", 0.1)
    assert check("endless") == 1
    good, bad, endless, other = (tmp_path / "report.md").read_text().split("\n## ")[1:]
    assert "passed" in good
    assert "\n42\n" in good
    assert "FAILED with exit code 3" in bad
    assert "FAILED to finish in time" in endless
    assert "Not run" in other
