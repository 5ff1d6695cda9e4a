"""Downloads a model into the Hugging Face cache. Nothing else in Jitney uses the network."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from jitney.model.errors import JitneyError
from jitney.model.files.draft_heads import holds_draft_head
from jitney.model.files.hf_folder import ADAPTER, CONFIG, INDEX, WEIGHTS, weight_files
from jitney.model.files.hub_cache import HubName
from jitney.model.files.locate import MORE_TEMPLATES, TOKENIZERS, beside_the_weights, locate_cached
from jitney.model.files.palette import PALETTE
from jitney.model.files.shards import gguf_models, shard_names


def pull(name: str, revision: str | None = None) -> Path:
    """Downloads what Jitney needs of an alias, `owner/repo` or `owner/repo/file.gguf`, and returns the path to load.

    `revision` is a branch, a tag or a commit. The name may end in `@REVISION` instead.
    """
    from huggingface_hub import errors

    if revision is not None and not name.endswith(f"@{revision}"):
        if "@" in name:
            raise JitneyError(f"{name} names a revision, and --revision another: give one")
        name = f"{name}@{revision}"
    hub = HubName.parse(name)
    if hub is None:
        raise JitneyError(
            f"{name!r} is not a hub id (owner/repo or owner/repo/file.gguf, with any @REVISION) or an alias. "
            f"The aliases are {', '.join(PALETTE)}."
        )
    try:
        return _pull(hub)
    except errors.GatedRepoError as error:
        raise JitneyError(
            f"{hub.repository} is gated: accept its terms on its Hugging Face page, then log in with `hf auth login`"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise JitneyError(
            f"there is no repository {hub.repository} on Hugging Face. If it is private, log in with `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise JitneyError(f"{hub.repository} has no branch, tag or commit {hub.revision}") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise JitneyError(f"Hugging Face answered the request for {hub.repository} with status {status}") from error
    except (errors.HTTPError, OSError) as error:  # The first is the base class of whichever HTTP client the hub uses.
        return _already_here(name, f"could not download {hub.repository} ({error})")


def _already_here(name: str, failure: str) -> Path:
    try:
        path = locate_cached(name)
    except JitneyError:
        raise JitneyError(f"{failure}. Check the network connection and the free disk space.") from None
    logging.getLogger(__name__).warning("%s; keeping the copy that is already in the cache", failure)
    return path


def _pull(hub: HubName) -> Path:
    import huggingface_hub

    found = huggingface_hub.model_info(hub.repository, revision=hub.revision)
    offered, commit = [file.rfilename for file in found.siblings or []], str(found.sha)

    def download(names: list[str]) -> Path:
        """All at one commit, one by one: mirrors that serve files may not list a repository. Returns the folder."""
        if missing := [name for name in names if name not in offered]:
            raise JitneyError(f"{hub.repository} has no file {missing[0]}")
        paths = [
            huggingface_hub.hf_hub_download(hub.repository, name, revision=commit) for name in dict.fromkeys(names)
        ]
        return Path(paths[0]).parents[names[0].count("/")]

    path = _download_model(hub, offered, download)
    hub.record(commit)  # only now, so that an interrupted download leaves the earlier model in use
    return path


def _download_model(hub: HubName, offered: list[str], download: Callable[[list[str]], Path]) -> Path:
    has_weights = WEIGHTS in offered or INDEX in offered
    if not (hub.file or has_weights) and ADAPTER[0] in offered:
        return download(list(ADAPTER))
    if hub.file or not has_weights:
        shards = shard_names(_choose_gguf(hub, offered))
        return download(shards) / shards[0]
    if not (set(TOKENIZERS) & set(offered) or holds_draft_head(download([CONFIG]))):  # a head uses its target's
        raise JitneyError(f"{hub.repository} has no {' or '.join(TOKENIZERS)}")
    others = [name for name in offered if name in ADAPTER or name.startswith(f"{MORE_TEMPLATES}/")]
    small = [CONFIG, *beside_the_weights(offered), *others]
    if WEIGHTS in offered:
        return download([*small, WEIGHTS])
    # Some repositories hold a second copy of the weights under other names; the index tells which is which.
    return download(weight_files(download([*small, INDEX])))


def _choose_gguf(hub: HubName, offered: list[str]) -> str:
    if hub.file in offered:
        return str(hub.file)
    models = gguf_models(offered)
    if not hub.file and len(models) == 1:
        return models[0]
    if not models:
        wanted = hub.file or (
            f"{WEIGHTS} and no GGUF file. Pickled weights are never read, since they can run code: "
            "save them as safetensors, as transformers' save_pretrained does, and give Jitney that folder"
        )
        raise JitneyError(f"{replace(hub, file=None)} has no {wanted}.")
    fault = f"has no {hub.file}" if hub.file else "has several GGUF files"
    choices = "".join(f"\n  jitney pull {replace(hub, file=model)}" for model in models)
    raise JitneyError(f"{hub.repository} {fault}. Choose one:{choices}")
