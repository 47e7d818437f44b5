"""examples/web_app, in a real browser."""

import asyncio
import runpy
import shutil

import pytest
from llm import tiny_models
from playwright.async_api import async_playwright, expect
from support import ROOT, eventually
from web.served import on_uvicorn

from asynctriton import Spec, model

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>\n\ndata: {}\u2028世界'


@pytest.mark.one_loop
@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
async def test_the_page_searches_and_chats_and_shows_model_text_as_text(monkeypatch, tmp_path):
    stopped = []

    @model(name="chat", inputs={"messages": Spec(str)}, outputs={"text": Spec(str)})
    async def scripted(messages):
        for character in MARKUP:
            yield {"text": character}
        if "crash" in messages:
            raise RuntimeError("<i>no more</i>")
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    monkeypatch.setenv("GENERATOR", str(tiny_models.write(tmp_path / "tiny")))
    example = runpy.run_path(ROOT / "examples/web_app/app.py")
    async with on_uvicorn(example["app"]) as port, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        page = await browser.new_page()
        problems = []
        page.on("pageerror", problems.append)
        await page.goto(f"http://127.0.0.1:{port}/")

        await page.get_by_label("Query").fill("when does the railway go to Portugal")
        await page.keyboard.press("Enter")
        await expect(page.locator("#results li").first).to_contain_text("Lisbon")

        async def say(text):
            await expect(page.get_by_role("button", name="Send")).to_be_enabled(timeout=30_000)
            await page.get_by_label("Message").fill(text)
            await page.keyboard.press("Enter")

        answer = page.locator(".assistant").last
        await say("Hello")
        await expect(answer).not_to_be_empty()
        await expect(page.get_by_role("button", name="Send")).to_be_enabled(timeout=30_000)
        await expect(page.locator(".error")).to_have_count(0)

        await example["server"].load(scripted)
        await say("<b>mine</b>")
        await expect(answer).to_contain_text("世界")
        assert await answer.text_content() == MARKUP
        await page.get_by_role("button", name="Stop").click()
        await eventually(lambda: stopped)

        await say("crash")
        await expect(page.locator(".error")).to_contain_text("<i>no more</i>")
        await expect(page.locator("#conversation :is(img, b, i)")).to_have_count(0)
        assert not problems
        await browser.close()
