import shutil
from concurrent.futures import ThreadPoolExecutor, TimeoutError
from urllib.parse import quote

import pytest
from fastapi import Depends, FastAPI, Header, HTTPException
from fastapi.testclient import TestClient

from tests.support import models
from tests.support.engines import SMALL
from tests.support.stale import export_stale

ENGINES, EXPORT, STATUS = (f"/sd-engines/v1/{name}" for name in ("engines", "export", "status"))


def serve(host):
    def guard(password: str = Header("")):
        if password != "open":
            raise HTTPException(401)

    app = FastAPI()
    app.add_api_route("/sdapi/v1/txt2img", lambda: None, methods=["POST"], dependencies=[Depends(guard)])
    host.callbacks.fire("on_app_started", None, app)
    return TestClient(app, headers={"password": "open"})


@pytest.mark.slow
@pytest.mark.field_case("With --api or --nowebui, exports and images need only HTTP")
def test_export_list_delete(host, unet):
    client = serve(host)
    engine = client.post(EXPORT, json={"profile": SMALL}).json()
    assert (engine["profile"], engine["check"]["passed"]) == (SMALL, True)
    assert client.get(ENGINES).json() == [engine]
    assert [client.delete(f"{ENGINES}/{engine['id']}").status_code for _ in range(2)] == [200, 404]
    assert client.get(ENGINES).json() == []


@pytest.mark.slow
def test_an_export_can_bake_the_weights_in(host, unet):
    engine = serve(host).post(EXPORT, json={"profile": SMALL, "weights": "baked"}).json()
    assert (engine["kind"], engine["weights"], engine["check"]["passed"]) == ("baked", "baked", True)


def test_an_engine_for_another_gpu_is_listed_as_stale(host, adapter):
    export_stale(adapter.store)
    (engine,) = serve(host).get(ENGINES).json()
    assert (engine["status"], engine["target"]) == ("stale", "sm_75")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"preset": "huge"}, "Choose one of"),
        ({"preset": 5}, "as a string"),
        ({"weights": "melted"}, "Use inputs, refit or baked"),
        ({"preset": "Default", "profile": SMALL}, "one of them"),
        ({"profile": SMALL | {"width_px": 7}}, "between 8"),
        ({"file": "model.safetensors"}, "no field 'file'"),
        ({"model": "model.safetensors"}, "unet or controlnet"),
        ({"model": "controlnet", "weights": "baked"}, "serves every ControlNet"),
        ([], "JSON object"),
        ({}, "No checkpoint is loaded"),
    ],
)
def test_a_bad_request_is_a_400_and_leaves_nothing(body, message, host, adapter):
    response = serve(host).post(EXPORT, json=body)
    assert response.status_code == 400
    assert message in response.json()["detail"]
    assert not adapter.store.root.exists()


def test_the_routes_have_the_hosts_guard_and_need_its_api(host):
    client = serve(host)
    for method, path in (("GET", ENGINES), ("GET", STATUS), ("POST", EXPORT), ("DELETE", f"{ENGINES}/x")):
        assert client.request(method, path, headers={"password": "wrong"}).status_code == 401
    host.cmd_opts.api = False
    assert serve(host).get(ENGINES).status_code == 404


@pytest.mark.field_case("With --api or --nowebui, exports and images need only HTTP")
def test_the_routes_are_there_without_a_page(host, unet, reference):
    host.cmd_opts.api, host.cmd_opts.nowebui = False, True
    engine = serve(host).post(EXPORT, json={"profile": SMALL}).json()
    job, _ = host.sample([models.example(reference)[0]])
    assert job.extra_generation_params == {"Engine": engine["id"]}


def test_the_status_has_the_last_jobs_engines_and_fallbacks(host, unet, reference):
    client, call = serve(host), models.example(reference)[0]
    assert client.get(STATUS).json() == {"engines": [], "fallbacks": []}
    host.sample([call])
    status = client.get(STATUS).json()
    assert status["engines"] == []
    assert ["no engine has been exported" in reason for reason in status["fallbacks"]] == [True]
    engine = client.post(EXPORT, json={"profile": SMALL}).json()
    host.sample([call])
    assert client.get(STATUS).json() == {"engines": [engine["id"]], "fallbacks": []}
    host.opts.sd_unet = "None"
    host.sample([call])
    assert client.get(STATUS).json() == {"engines": [], "fallbacks": []}


def test_an_id_cannot_name_a_path(host, adapter):
    engine, client = export_stale(adapter.store), serve(host)
    neighbour = adapter.store.root.with_name(engine.id)
    shutil.copytree(engine.folder, neighbour)
    files = sorted(neighbour.parent.rglob("*"))
    names = ["..", ".", "*", str(neighbour), f"../{engine.id}", f"..\\{engine.id}", f"C:{engine.id}"]
    for name in (*names, *(engine.id + end for end in ("/manifest.json", "\0", "\n", ".", " ", "\udcff"))):
        path = quote(name, safe="", errors="surrogateescape").replace(".", "%2E")
        assert client.delete(f"{ENGINES}/{path}").status_code == 404, name
    assert sorted(neighbour.parent.rglob("*")) == files


def test_an_export_waits_for_the_hosts_job(host, unet, adapter):
    with ThreadPoolExecutor() as pool:
        with host.queue_lock:
            export = pool.submit(serve(host).post, EXPORT, json={"profile": SMALL})
            with pytest.raises(TimeoutError):
                export.result(timeout=2)
            assert not adapter.store.root.exists()
        assert export.result().status_code == 200
