"""The `push_to_hub` of a sentence-transformers model that contains an mHC model. The original sends local paths."""

from pathlib import Path

from huggingface_hub import HfApi

from hf_mhc._upstream import patches
from hf_mhc.integrations import hub


def on_push(call: patches.PatchedCall) -> str | None:
    """Push the model, or the folder `local_model_path`, and return the URL of the commit or the pull request.

    `replace_model_card` has no effect: as in every push, generated text is replaced and a person's text is kept.
    """
    call.bound.apply_defaults()
    arguments = call.arguments
    names = ("repo_id", "private", "token", "revision", "create_pr", "commit_message")
    destination = hub.Destination(**{name: arguments[name] for name in names})
    # Unlike Transformers, that library refuses a repository that exists, unless it is told otherwise.
    may_exist = arguments["exist_ok"] or destination.create_pr
    api = HfApi(token=destination.token)
    repo_id = api.create_repo(destination.repo_id, private=destination.private, exist_ok=may_exist).repo_id
    if arguments["local_model_path"]:
        commit = hub.push(Path(arguments["local_model_path"]), destination)
        return commit.pr_url or commit.commit_url
    call.instance.model_card_data.set_model_id(repo_id)
    saving = {name: arguments[name] for name in ("train_datasets", "safe_serialization")}
    pushed = hub.push_model(call.instance, destination, model_name=repo_id, **saving)
    return None if pushed is None else pushed.pr_url or pushed.commit_url
