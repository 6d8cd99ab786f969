"""Makes a sanitizer's report fail the test, whichever process wrote it and whatever became of its output."""

from collections.abc import Iterator
from pathlib import Path

import pytest


def take_reports(folder: Path) -> None:
    reports = {path: path.read_text(errors="replace") for path in folder.iterdir()}
    for path in reports:
        path.unlink()
    if reports:
        pytest.fail("\n".join(reports.values()), pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def sanitizer_reports(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    folder = tmp_path_factory.mktemp("sanitizers")
    with pytest.MonkeyPatch.context() as patch:
        for sanitizer in ("ASAN", "UBSAN", "TSAN"):
            patch.setenv(f"{sanitizer}_OPTIONS", f"log_path={folder}/report", prepend=":")
        suppressions = Path(__file__).with_name("tsan_suppressions.txt")
        patch.setenv("TSAN_OPTIONS", f"suppressions={suppressions}", prepend=":")
        yield folder
    take_reports(folder)


@pytest.fixture(autouse=True)
def no_sanitizer_report(sanitizer_reports: Path) -> Iterator[None]:
    yield
    take_reports(sanitizer_reports)
