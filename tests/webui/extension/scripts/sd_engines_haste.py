"""Shortens calibration and the tab's comparison, which would take minutes on a CPU."""

from modules import script_callbacks


def shorten(_demo, _app):
    from sd_engines._runtime.quantisation import calibration
    from sd_engines.hosts._webui import service

    calibration._FEWEST_RUNS = calibration._MOST_RUNS = 1
    calibration._STEPS = 3
    service.USUAL_STEPS = 18  # the fewest that the step caches run in


script_callbacks.on_app_started(shorten)
