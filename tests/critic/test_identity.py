"""A job uses one critic, whichever server comes to answer at its address."""

import contextlib
import dataclasses
import shutil

import pytest

from tests.critic import toy
from tests.critic.serving import contents, served
from tests.support import logged
from tfrl.critic.client import CriticClient
from tfrl.errors import Error, InputError
from tfrl.training.checkpoints import CheckpointManager

TUNING = {"ac_training": True, "critic_warmup_batches": 0, "batch_size": 4, "k": 1, "lr": 1e-5}


def client_of(address, schema=toy.SCHEMA):
    return contextlib.closing(CriticClient(address, schema))


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_client_leaves_another_critic_at_its_address_untouched(tmp_path, caplog, is_copy):
    with contextlib.ExitStack() as stack:
        with served(tmp_path / "own") as address:
            client = stack.enter_context(client_of(address))
            client.add(toy.episodes(2))
        if is_copy:
            shutil.copytree(tmp_path / "own", tmp_path / "other")
        with served(tmp_path / "other", address):
            for call in (client.add, client.estimate, lambda _: client.status()):
                with pytest.raises(Error, match="another critic"):
                    call(toy.episodes(2))
            schema = toy.SCHEMA if is_copy else dataclasses.replace(toy.SCHEMA, reward="still free")
            with client_of(address, schema) as owner:
                assert owner.add(toy.episodes(1)).episodes == 1 + 2 * is_copy
        assert "restarted" not in caplog.text
        with served((tmp_path / "own").rename(tmp_path / "renamed"), address):
            assert client.add(toy.episodes(2)).episodes == 4


def test_a_trainer_saves_and_stops_until_its_own_critic_is_back(
    tfrl, tmp_path, model, monkeypatch, eager
):
    add, servers = CriticClient.add, contextlib.ExitStack()

    def add_and_lose_the_port(client, episodes):
        status = add(client, episodes)
        servers.close()
        servers.enter_context(served(tmp_path / "other", address))
        return status

    def episodes():
        return tfrl("critic-status", critic_address=address).json["episodes"]

    with servers:
        address = servers.enter_context(served(tmp_path / "shared"))
        flags = TUNING | {"log_root": tmp_path, "critic_address": address}
        with monkeypatch.context() as patch:
            patch.setattr(CriticClient, "add", add_and_lose_the_port)
            outcome = tfrl("train", max_iter=152, **flags)
        outcome.refused(address, "another critic", "Step 151 is saved", status=1)

        tfrl("train", max_iter=152, **flags).refused("another critic", "--critic_id=")
        tfrl("decode", model=model, critic_address=address).refused("another critic")
        question = {"model": model, "article": "we saw", "critic_address": address}
        tfrl("critic-query", **question).refused("another critic")
        for command in (["train", "--max_iter=152"], ["decode", "--guided"]):
            tfrl(*command, log_root=tmp_path).refused(f"--critic_address={address}")
        assert (episodes(), len(logged(model)), (model / "dqn").exists()) == (0, 151, False)

        with served(tmp_path / "shared") as moved:
            assert tfrl("train", max_iter=152, **flags | {"critic_address": moved}).status == 0
            other = tfrl("critic-status", critic_address=address).json["critic_id"]
            assert tfrl("train", max_iter=153, critic_id=other, **flags).json["step"] == 153
            assert episodes() == 4
            outcome = tfrl("train", max_iter=154, **flags | {"critic_address": moved})
            outcome.refused("another critic", f"not {other}")

    with served(model):
        flags = {"log_root": tmp_path, "max_iter": 154}
        tfrl("train", **flags).refused("another critic")
        assert tfrl("train", critic_id="own", **flags).json["step"] == 154
        assert tfrl("critic-query", model=model, article="we saw", critic_id=other).status == 2
    assert not (model / "critic.json").exists()


def test_a_refused_trainer_or_server_changes_nothing_in_the_critics_folder(tfrl, tmp_path, model):
    with served(model) as address:
        with client_of(address, dataclasses.replace(toy.SCHEMA, rewards_known=False)) as client:
            client.add(toy.episodes(4)._replace(candidate_rewards=None))
        tfrl("train", log_root=tmp_path, max_iter=151, **TUNING).refused("reward is toy")
    assert not (model / "critic.json").exists()
    before = contents(model / "dqn")
    flags = TUNING | {"dqn_replay_buffer_size": 1, "candidates": 8}
    tfrl("train", log_root=tmp_path, max_iter=151, **flags).refused("candidates is 2, not 8")
    with (
        pytest.raises(InputError, match="need rewards_known"),
        served(model, calculate_true_q=True),
    ):
        pass
    assert contents(model / "dqn") == before
    assert CheckpointManager(model / "train").steps()[-1] == 150


def test_suggested_commands_name_the_run(tfrl, tmp_path, model):
    place = f"--log_root={tmp_path} --exp_name=default"
    tfrl("critic-status", log_root=tmp_path).refused(f"`tfrl critic-server {place}`")
    tfrl("decode", "--guided", model=model).refused(f"`tfrl train {place} --ac_training`")
