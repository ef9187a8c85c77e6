// The server renders each page. This module draws its charts, and refreshes it when a form or the results change.
import { drawChart } from "./chart.js";
import { downloadSvg } from "./svg.js";

const POLL_INTERVAL_MS = 2000;
const SEARCH_DEBOUNCE_MS = 200;
const getMain = () => document.querySelector("main");
let latestRequestId = 0, requestedUrl, debounceTimer, drawnWidth;

function drawCharts() {
  for (const container of document.querySelectorAll(".plot")) {
    container.chart ??= JSON.parse(container.querySelector("script").textContent);
    drawChart(container, container.chart);
  }
  drawnWidth = innerWidth;
  getMain().dataset.drawn = "";
}

// Replace <main> with that of the page at `url`, and keep the focus. A response to a superseded request is ignored.
async function refreshPage(url) {
  const requestId = ++latestRequestId;
  requestedUrl = url;
  const html = await (await fetch(url)).text();
  if (requestId !== latestRequestId) return;
  const nextDocument = new DOMParser().parseFromString(html, "text/html");
  if (!nextDocument.querySelector("main:not(.no-refresh)")) return location.assign(url);
  const focused = document.activeElement;
  const { name, selectionStart, selectionEnd } = focused;
  getMain().replaceWith(nextDocument.querySelector("main"));
  document.getElementById("tooltip").hidden = true;
  document.title = nextDocument.title;
  history.replaceState(null, "", url);
  const replacement = name && document.getElementsByName(name)[0];
  if (replacement?.type === "search") {
    replacement.value = focused.value; // includes text that was typed during the request
    replacement.setSelectionRange(selectionStart, selectionEnd);
  }
  if (replacement) replacement.focus({ preventScroll: true });
  drawCharts();
}

function downloadFigure(figure) {
  const selections = [...figure.querySelectorAll("select")].filter(({ value }) => value).map((select) => select.selectedOptions[0].text);
  const title = `${getMain().dataset.title}: ${[figure.querySelector("h2").textContent, ...selections].join(", ")}`;
  downloadSvg(figure.querySelector(".plot svg"), title, title);
}

async function pollState() {
  let notice;
  try {
    const state = await (await fetch("/state")).json();
    notice = state.notice;
    if (state.version !== getMain().dataset.version) {
      if (getMain().matches(".no-refresh")) notice = "The results have changed. Reload the page to see them.";
      else await refreshPage(requestedUrl ?? location.href);
    }
  } catch {
    notice = "The explorer has stopped. Start it again with “histoatlas view”.";
  }
  Object.assign(document.getElementById("notice"), { textContent: notice, hidden: !notice });
  setTimeout(pollState, POLL_INTERVAL_MS);
}

document.addEventListener("input", ({ target }) => {
  if (!target.form?.matches("[data-live]")) return;
  const query = new URLSearchParams([...new FormData(target.form)].filter(([, value]) => value));
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(refreshPage, target.type === "search" ? SEARCH_DEBOUNCE_MS : 0, `${location.pathname}?${query}`);
});

document.addEventListener("click", (event) => {
  const { target } = event;
  if (target.closest("a[data-refresh]") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    refreshPage(target.closest("a").href);
  } else if (target.closest("[data-save]")) {
    downloadFigure(target.closest("figure"));
  } else if (!target.closest("a") && !getSelection().toString()) {
    target.closest("tr[data-clickable]")?.querySelector("a").click();
  }
});

addEventListener("resize", () => {
  if (drawnWidth !== innerWidth) drawCharts();
});

drawCharts();
pollState();
