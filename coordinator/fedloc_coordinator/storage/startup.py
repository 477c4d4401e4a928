"""Choosing the initial checkpoint: a new fleet, the stored state, or a replacement model."""

import logging
import secrets
from dataclasses import replace

from fedloc.errors import FedlocError
from fedloc.model.model import Model
from fedloc.surveys.site import Site
from fedloc.training.new_model import build_untrained_model
from fedloc_coordinator.rounds.state import Checkpoint, FleetState
from fedloc_coordinator.storage.store import CoordinatorStore
from fedloc_export.model_file import read_model

log = logging.getLogger(__name__)


def load_initial_checkpoint(
    store: CoordinatorStore,
    model: Model | None,
    site_id: str | None,
    replace_model: bool,
    site: Site,
) -> Checkpoint:
    """Return the checkpoint to start from, with its site ID set to `site_id` if that is given.

    A fleet resumes from `store`, and switches to `model` only if `replace_model` is set. With
    neither a stored checkpoint nor a `model`, it starts from untrained weights for `site`.
    """
    checkpoint = store.load_checkpoint()
    if checkpoint is None:
        checkpoint = _create_checkpoint(store, model, replace_model, site)
    elif model is not None:
        checkpoint = _reconcile_checkpoint(store, checkpoint, model, replace_model)
    site_id = site_id or checkpoint.model.metadata.site_id
    return replace(checkpoint, model=checkpoint.model.with_metadata(site_id=site_id))


def _create_checkpoint(
    store: CoordinatorStore, model: Model | None, replace_model: bool, site: Site
) -> Checkpoint:
    """Start a new fleet, unless that would silently overwrite an earlier fleet's model file."""
    has_model_file = store.model_path.exists()
    if model is None:
        if has_model_file:
            raise store.build_lost_database_error()
        site_id = site.id or f"site-{secrets.token_hex(4)}"
        model = build_untrained_model("default", site, 0).with_metadata(site_id=site_id)
    elif has_model_file and not replace_model:
        exported_model = read_model(store.model_path)
        if exported_model.digest != model.digest:
            raise store.build_lost_database_error()
    fleet_id = secrets.token_hex(8)
    state = FleetState(fleet_id, model.digest, model.metadata.version, takeover=replace_model)
    return Checkpoint(state, model)


def _reconcile_checkpoint(
    store: CoordinatorStore, checkpoint: Checkpoint, model: Model, replace_model: bool
) -> Checkpoint:
    """Resume `checkpoint` or switch it to `model`. Raises FedlocError if they are unrelated."""
    if model.original_digest == checkpoint.state.source_digest:
        # Converting a format-1 model changes its digest.
        state = replace(checkpoint.state, source_digest=model.digest)
        checkpoint = replace(checkpoint, state=state)
    if replace_model and model.digest != checkpoint.state.source_digest:
        checkpoint = checkpoint.switch_model(model, base_version=0)
        version = checkpoint.model.metadata.version
        log.info("Moving the fleet to the new model, as version %d.", version)
        state = replace(checkpoint.state, source_digest=model.digest, source_version=version)
        return replace(checkpoint, state=state)
    if model.digest not in (checkpoint.state.source_digest, *store.load_digests().values()):
        raise FedlocError(
            f"This state directory belongs to another model than {model.digest[:16]}. Give the "
            "model that it began with to resume, or pass --replace-model to move the fleet "
            "to this one."
        )
    if replace_model:
        log.info(
            "The fleet has had this model, so it resumes. "
            "To go back to it, use 'coordinator rollback --to VERSION'."
        )
        return replace(checkpoint, state=replace(checkpoint.state, takeover=True))
    return checkpoint
