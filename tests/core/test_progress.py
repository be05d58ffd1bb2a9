import logging

import pytest

from rsbench.core.progress import portion, progress_bar


@pytest.mark.parametrize("spent", [30, 100, 250])
def test_the_bar_moves_with_every_pass_and_keeps_the_work_to_come(spent, caplog):
    caplog.set_level(logging.INFO, "rsbench")
    with progress_bar("Work", 100 + 40) as bar:
        with portion(bar, 100) as advance:
            for done in range(10, spent + 1, 10):
                advance(10)
                assert bar.n == done
        assert bar.total - bar.n == 40
