"""The page's server, and the run behind it, with no browser."""

import json
import signal
import socket
import threading
from contextlib import closing
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from PIL import Image

from engine import ConfigError
from engine.data.columns import Columns
from engine.runner.task import current_task
from middleware.reward_models.preferences import person
from middleware.reward_models.preferences.labels import Labels
from middleware.reward_models.preferences.segments import Segment
from middleware.reward_models.preferences.server import LabellingPage, Progress
from tests.preferences.parts import answers_in, last_logged, taught
from tests.resume.stopping import resume
from tests.roles.parts import wait_for


def request(link, path, method="GET"):
    address = urlsplit(link)
    with closing(HTTPConnection(address.netloc, timeout=30)) as connection:
        connection.request(method, path if path.startswith("/") else address.path + path)
        response = connection.getresponse()
        return response.status, response.read()


def state(link):
    return json.loads(request(link, "state")[1])


def press(link, number, key):
    return request(link, f"pairs/{number}/{key}", "POST")[0]


@pytest.fixture
def page():
    labels = Labels(spaces.Discrete(2), spaces.Discrete(2))
    labels.folder = Path("labels").absolute()
    for _ in range(3):
        labels.add(*(Segment(Columns(obs=np.zeros(2)), clip) for clip in (b"one", b"other")))
    with closing(LabellingPage(labels, Progress("run", 3, 100), lambda: None, 0)) as page:
        yield page


def test_an_answer_is_on_disk_when_it_is_acknowledged_and_counts_once(page):
    assert request(page.link, "pairs/1/right.webp") == (200, b"other")
    assert [press(page.link, 1, "left"), press(page.link, 1, "right"), press(page.link, 9, "left")] == [200, 409, 409]
    assert press(page.link, 2, "skip") == 200
    assert answers_in(".") == {1: "left", 2: "skip"}
    assert [press(page.link, number, "undo") for number in (1, 2, 2)] == [409, 200, 409]
    assert answers_in(".") == {1: "left"}
    assert state(page.link).items() >= {"pair": 2, "last": 1, "labels": 1}.items()


def test_undo_takes_back_the_latest_answer_though_its_pair_is_an_earlier_one(page):
    assert [press(page.link, 3, "left"), press(page.link, 1, "right"), state(page.link)["last"]] == [200, 200, 1]
    assert [press(page.link, number, "undo") for number in (3, 1)] == [409, 200]


def test_a_run_that_ends_before_its_answers_says_so(said):
    taught("reward_model.teacher=browser", "reward_model.exploration_steps=150", "reward_model.round_steps=100")
    assert any(said("ended with 3 pairs unanswered"))


def test_of_many_presses_at_once_one_counts(page):
    statuses = []
    tabs = [threading.Thread(target=lambda: statuses.append(press(page.link, 1, "equal"))) for _ in range(8)]
    for act in (threading.Thread.start, threading.Thread.join):
        for tab in tabs:
            act(tab)
    assert sorted(statuses) == [200, *[409] * 7]


def test_an_answer_that_cannot_be_written_is_not_counted(page):
    Path("labels/000001.txt").mkdir()
    status, text = request(page.link, "pairs/1/left", "POST")
    assert (status, state(page.link)["labels"]) == (507, 0)
    assert b"Cannot write" in text


def test_it_needs_its_token_and_listens_on_the_loopback_address_alone(page):
    for path in ("/", "/state", "/wrong/state", "/%C3%A9/state", "/wrong/pairs/1/left.webp"):
        assert request(page.link, path)[0] == 403
    assert request(page.link, "/wrong/pairs/1/left", "POST")[0] == 403
    assert [request(page.link, "pairs/1/left")[0], press(page.link, 1, "maybe")] == [405, 404]
    assert not answers_in(".")
    port = urlsplit(page.link).port
    listening = [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    assert [each.laddr.ip for each in listening if each.laddr.port == port] == ["127.0.0.1"]


def test_the_page_needs_nothing_from_elsewhere(page):
    for name in ("", "page.js", "page.css"):
        status, text = request(page.link, name)
        assert status == 200
        assert b"://" not in text


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"cannot listen on port {port}"):
            taught("reward_model.teacher=browser", f"reward_model.teacher.kwargs.port={port}")


@pytest.fixture
def at_the_page(monkeypatch):
    """Has a function of the link act as the person, in a thread. Returns what it returned or raised."""

    def sit_down(act):
        outcome = []

        def opened(*arguments):
            page = LabellingPage(*arguments)
            threading.Thread(target=guarded, args=(page, current_task()), daemon=True).start()
            return page

        def guarded(page, running):
            try:
                outcome.append(act(page.link))
            except BaseException as error:
                outcome.append(error)
                running.checkpointer.interrupts.signal = signal.SIGTERM  # or it would wait for ever

        monkeypatch.setattr(person, "LabellingPage", opened)
        return outcome

    return sit_down


def answer_until(link, count):
    """Only ever when training waits. Gives the step at each answer."""
    waits = []
    for number in range(state(link)["labels"] + 1, count + 1):
        wait_for(lambda: (now := state(link))["is_waiting"] and now["pair"], pause=0.01)
        waits.append(state(link)["env_step"])
        assert press(link, number, "left" if number % 2 else "right") == 200
    return waits


@pytest.mark.parametrize("collectors", [0, 1])
def test_training_runs_a_round_ahead_of_the_person_and_no_further(at_the_page, workers, collectors):
    """Rounds are due at steps 20, 42, 64 and 86, and steps come in sevens."""

    def act(link):
        wait_for(lambda: state(link)["is_waiting"])
        first, clip = state(link), Image.open(BytesIO(request(link, "pairs/1/left.webp")[1]))
        assert (first["env_step"], first["pair"], clip.n_frames) == (42, 1, 5)
        assert Image.open(BytesIO(request(link, "latest.webp")[1])).format == "WEBP"
        return answer_until(link, 12)

    outcome = at_the_page(act)
    run = taught("reward_model.teacher=browser", f"run.collectors={collectors}")
    wait_for(lambda: outcome)
    assert outcome == [[42, 42, 70, 70, 70, 91, 91, 91, 112, 112, 112, 112]]  # at the end it waits for them all
    assert len(answers_in(run.run_dir)) == last_logged(run.run_dir, "reward/preferences/labels") == 12


def test_a_run_that_is_stopped_while_it_waits_saves_and_goes_on_with_the_same_pair(at_the_page):
    def leave(link):
        answer_until(link, 4)
        raise KeyboardInterrupt

    at_the_page(leave)
    with pytest.raises(SystemExit):
        taught("reward_model.teacher=browser", out="run")
    fifth, before = Path("run/labels/000005.safetensors").read_bytes(), answers_in("run")
    outcome = at_the_page(lambda link: (state(link)["pair"], answer_until(link, 12)))
    assert resume("run").env_steps >= 200
    wait_for(lambda: outcome)
    assert outcome[0][0] == 5
    assert Path("run/labels/000005.safetensors").read_bytes() == fifth
    assert answers_in("run").items() > before.items()
