import pytest

from common.training import forecast


@pytest.mark.parametrize("seconds, left, is_long", [(0.1, "83 minutes", False), (50, "29 days", True)])
def test_the_time_to_finish_is_said_once(monkeypatch, caplog, seconds, left, is_long):
    monkeypatch.setattr(forecast.jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(forecast.time, "perf_counter", lambda: 1000 + step * seconds)
    told = forecast.Forecast(100, 50_100)
    for step in range(101, 200):
        told.after(step)
    assert caplog.text.count(f"about {left}") == 1 and ("--config.network" in caplog.text) == is_long
