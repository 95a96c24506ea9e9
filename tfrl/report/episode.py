"""One episode of an agent's best policy, as an animation for its report."""

import base64
import contextlib
import io

from tfrl.agents.config import AgentConfig
from tfrl.agents.jobs import open_env
from tfrl.agents.policy import load_for_env
from tfrl.errors import Error
from tfrl.training.imports import explaining_env_errors, require_extra
from tfrl.training.run_dir import RunDir

_MAX_FRAMES = 250  # A longer episode shows every second frame, or every fourth, and so on.
_MAX_PIXELS = 400  # Of a frame's width and height.
_SHORTEST_FRAME_MS = 20  # Browsers slow down an animation whose frames are shorter.


def episode_content(run: RunDir, env: str) -> dict[str, object]:
    """Returns the animation with its return and length, or else the reason why there is none.

    `env` is the user's `--env`, or "". If it is given, a failure is an error.
    """
    try:
        return _animate(run, env)
    except Error as error:
        if env:
            raise
        return {"reason": str(error)}


def _animate(run: RunDir, env_id: str) -> dict[str, object]:
    require_extra("agents", "gymnasium", "PIL")
    from PIL import Image

    from tfrl.agents.rollouts import Phase, episode_seeds, play

    config = run.load_config(AgentConfig, {"env": env_id} if env_id else {})
    factory = open_env(config, bool(env_id))
    if "rgb_array" not in factory.metadata.get("render_modes", ()):
        return {"reason": f"{factory.id} has no render mode rgb_array."}
    policy, _ = load_for_env(run, factory)
    [seed] = episode_seeds(Phase.TEST, [config.seed], 1)
    frames, stride, rewards = [], 1, []
    with (
        contextlib.closing(factory.make(render_mode="rgb_array")) as env,
        explaining_env_errors(factory.id),
    ):
        for step, reward in enumerate(play(factory, env, policy.greedy, seed)):
            rewards.append(reward)
            if step % stride == 0:
                frames.append(Image.fromarray(env.render()))  # type: ignore[arg-type]
                frames[-1].thumbnail((_MAX_PIXELS, _MAX_PIXELS))
            if len(frames) > _MAX_FRAMES:
                frames, stride = frames[::2], 2 * stride
    milliseconds = max(
        1000 * stride / (factory.metadata.get("render_fps") or 10), _SHORTEST_FRAME_MS
    )
    file = io.BytesIO()
    frames[0].save(
        file, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0
    )
    gif = base64.b64encode(file.getvalue()).decode()
    return {"gif": gif, "total": sum(rewards), "steps": len(rewards) - 1}
