"""Render a report as one self-contained page."""

from html import escape

from silvic_ray.report.schema import Report


def render_page(report: Report, baseline: Report | None) -> str:
    return f"<!doctype html><title>silvic-ray</title><p>{escape(report.status)}: {report.rows} rows"
