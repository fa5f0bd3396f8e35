"""`app`, the builder that `serve run serve_app:app key=value` calls."""

import logging
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from serve_app.api.access import is_loopback
from serve_app.checkpoints.sources.commits import begin_start
from serve_app.cluster import connection, head, ray_compat
from serve_app.cluster.preflight import StorePlan, check_start, plan_store
from serve_app.errors import GptjError, SettingsError
from serve_app.model.config import ModelConfig
from serve_app.serving import deployments
from serve_app.serving.launcher import exposure, start
from serve_app.serving.launcher.notes import StartNotes
from serve_app.serving.launcher.process import Launcher
from serve_app.serving.launcher.tenancy import Tenancy
from serve_app.serving.weights import Weights, make_recipe
from serve_app.settings.deployment import DeploymentSettings
from serve_app.settings.engine import EngineSettings
from serve_app.settings.load import load_settings
from serve_app.settings.resolve import public_name, resolve

logger = logging.getLogger(__name__)


def app(arguments: Mapping[str, Any]) -> serve.Application:
    """Build the application from settings, given here or as GPTJ_* variables."""
    command = start.serve_run_command()
    try:
        return build(arguments, command)
    except GptjError as error:
        if command is None:
            raise
        raise SystemExit(f"error: {error}") from None


def build(arguments: Mapping[str, Any], command: start.Command | None) -> serve.Application:
    """Check the settings, start or join Ray, begin converting the weights, and bind the
    deployments.

    `command` describes the `serve run` or `gptj serve` that this process is, if any. The process
    then also reports the start, and drains the server on a signal.
    """
    start.refuse_ray_client(command)
    if command:
        exposure.refuse_published_key(arguments, command.ray_options.get("runtime_env", {}))
    elif ray_compat.application_being_built():
        exposure.refuse_published_key(arguments, ray.get_runtime_context().runtime_env)
    head.adopt_settings_if_built_elsewhere()
    engine, api, settings = load_settings(arguments)
    begin_start()
    local = connection.starts_local_ray(command.address if command else None)
    store = StorePlan()
    if command:
        start.take_over_output()
    if local:
        exposure.check_keyless(exposure.Address(settings.host, settings.port), api, settings)
        start.check_ports(settings)
        api = exposure.checked_keys(api)
        engine, config, _ = outlook = check_start(engine)
        store = plan_store(outlook, settings.max_replicas or max(settings.min_replicas, 1))
        logger.info("Starting Ray, to serve %s", _summary(engine, config))
    start.join_cluster(settings, command, store.size)
    on_head = local or head.is_head()
    if not local:
        api = exposure.with_keys_of(head.head_settings(), api)
        api = exposure.checked_keys(api) if on_head else api

    if command:
        tenancy = Tenancy(command.app_name, command.route_prefix)
        tenancy.claim(command)
    else:
        tenancy = Tenancy(ray_compat.application_being_built() or "default")
    tenancy.warn_of_overrides()
    address = _address(tenancy, settings)
    exposure.check_keyless(address, api, settings)
    api = api.listening(on_loopback_alone=local and is_loopback(address.host))
    engine = resolve(engine, gpu=connection.has_gpu(connection.possible_nodes()))
    placement = deployments.place(engine, settings, tenancy, deployments.others_use([tenancy]))
    if not local:
        logger.info("Deploying %s", _summary(engine, None))

    url = address.url(tenancy.route_prefix or "")
    notes = StartNotes(f"at {url}", tenancy.updating, tenancy.key)
    if command:
        Launcher(tenancy, notes, settings, owns_ray=local).start()
    weights = Weights(make_recipe(engine, store.packed, on_head=on_head))
    # An update waits for its weights first, so a failed conversion leaves the old model serving.
    Weights.order([weights], wait=tenancy.updating)
    if tenancy.details is None:
        start.start_serve(settings, command, owns_ray=local)
    replicas = deployments.replicas_of(weights, engine, settings, placement, notes)
    return deployments.ingress_of(
        weights,
        replicas,
        api,
        settings,
        notes,
        most_replicas=placement.size.max_replicas,
        listens=start.listening_application() == tenancy.name,
    )


def _address(tenancy: Tenancy, settings: DeploymentSettings) -> exposure.Address:
    """Return where clients will connect: the ingresses' own port, or else Serve's proxy."""
    if tenancy.details is None or start.listening_application() == tenancy.name:
        return exposure.Address(settings.host, settings.port)
    host, port = ray_compat.proxy_address()
    if host is None or tenancy.details.get("proxy_location") == "Disabled":
        raise SettingsError("Serve is running with no HTTP proxy: set its proxy_location")
    address = exposure.Address(host, port, hides_callers=ray_compat.proxy_is_haproxy())
    exposure.check_proxy(address, settings)
    return address


def _summary(engine: EngineSettings, config: ModelConfig | None) -> str:
    size = f" ({config.parameters / 1e6:,.0f}M parameters)" if config else ""
    return f"{public_name(str(engine.model))}{size} on {engine.device}"
