// The zoomable slide viewer. Map coordinates are in µm, y increases downwards, and at zoom z a pixel is 2^-z µm.
import { downloadView } from "./slide-svg.js";
import { appendElement } from "./svg.js";

const MAX_SCALE_BAR_PX = 110;
const MAX_ZOOM = 3;
const getElement = (id) => document.getElementById(id);
const slide = JSON.parse(getElement("viewer").textContent);
const { layer: layerInput = { value: "none" }, nuclei: nucleiInput } = getElement("layers").elements;
const initialQuery = new URLSearchParams(location.search);
const hiddenNames = Object.fromEntries(["classes", "cells"].map((kind) => [kind, new Set(initialQuery.get(`hide_${kind}`)?.split(" "))]));

const [left, top, right, bottom] = slide.bounds;
const bounds = L.latLngBounds([top, left], [bottom, right]);
const map = L.map("map", {
  crs: L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) }),
  minZoom: slide.minZoom, maxZoom: MAX_ZOOM, zoomSnap: 0, wheelPxPerZoomLevel: 80,
  zoomControl: false, attributionControl: false,
});
getElement("map").style.background = slide.background;

// A high-density screen gets the tiles of the next zoom level at half size.
const zoomOffset = devicePixelRatio > 1.5 ? 1 : 0;
const buildTileUrl = (layerName, hidden = []) =>
  `${slide.tileUrl}/${layerName}/{z}/{x}/{y}?${new URLSearchParams({ v: slide.version, hide: [...hidden].join(" ") })}`;
const createTileLayer = (className, zIndex, maxNativeZoom = slide.maxZoom) => L.tileLayer("", {
  bounds, className, zIndex, tileSize: slide.tilePx >> zoomOffset, zoomOffset, updateWhenZooming: false,
  minZoom: slide.minZoom, maxNativeZoom: maxNativeZoom - zoomOffset,
});
const imageLayer = createTileLayer("image", 0, slide.imageZoom);
const overlayLayer = createTileLayer("overlay", 1), nucleiLayer = createTileLayer("nuclei", 2);
// Image tiles overlap by half a pixel, to prevent seams at a fractional zoom.
getElement("map").style.setProperty("--tile-size", `${imageLayer.options.tileSize + 0.5}px`);

// Remove the layer and add it again, because Leaflet's redraw() requests tiles at the fractional zoom.
function setLayerUrl(layer, url) {
  if (layer.options.currentUrl === url) return;
  layer.remove().options.currentUrl = url;
  if (url) layer.setUrl(url).addTo(map);
}

// Each section has a title, and either entries or a colour ramp.
function getLegendSections() {
  const layer = slide.layers[layerInput.value];
  return [
    layer && { kind: "classes", ...layer },
    nucleiInput.checked && { kind: "cells", title: "Nuclei", entries: slide.nuclei },
  ].filter(Boolean);
}

function drawLegend() {
  const sections = getLegendSections();
  const legend = Object.assign(getElement("legend"), { hidden: !sections.length, textContent: "" });
  for (const { kind, title, entries, colourRamp } of sections) {
    const section = appendElement(legend, "div");
    appendElement(section, "h3", {}, title);
    if (colourRamp) {
      const row = appendElement(section, "div", { class: "colour-bar" }, "0%");
      appendElement(row, "i").style.background = `linear-gradient(to right, ${colourRamp})`;
      row.append("100%");
    }
    for (const { name, label, colour, count } of entries ?? []) {
      const row = appendElement(section, "label", { title: "Show or hide" });
      const checkbox = appendElement(row, "input", { type: "checkbox", name: kind, value: name });
      checkbox.checked = !hiddenNames[kind].has(name);
      checkbox.style.color = colour;
      appendElement(row, "span", {}, label);
      if (count) appendElement(row, "small", {}, count.toLocaleString("en"));
    }
  }
}

// Return the label and the width in pixels of the longest round length that fits the scale bar.
function computeScaleBar() {
  const maxUm = MAX_SCALE_BAR_PX / 2 ** map.getZoom(), unit = 10 ** Math.floor(Math.log10(maxUm));
  const lengthUm = unit * [5, 2, 1].find((factor) => factor * unit <= maxUm);
  return { width: lengthUm * 2 ** map.getZoom(), label: lengthUm < 1000 ? `${lengthUm} µm` : `${lengthUm / 1000} mm` };
}

function updateScaleBarAndUrl() {
  const { lat: y, lng: x } = map.getCenter(), { width, label } = computeScaleBar();
  getElement("scale").firstChild.style.width = `${width}px`;
  getElement("scale").lastChild.textContent = label;
  const query = new URLSearchParams({
    x: x.toFixed(1), y: y.toFixed(1), mpp: (2 ** -map.getZoom()).toPrecision(4),
    layer: layerInput.value, nuclei: Number(nucleiInput.checked),
  });
  for (const [kind, names] of Object.entries(hiddenNames)) if (names.size) query.set(`hide_${kind}`, [...names].join(" "));
  history.replaceState(null, "", `?${query}`);
}

function updateLayers() {
  setLayerUrl(overlayLayer, layerInput.value !== "none" && buildTileUrl(layerInput.value, hiddenNames.classes));
  setLayerUrl(nucleiLayer, nucleiInput.checked && buildTileUrl("nuclei", hiddenNames.cells));
  updateScaleBarAndUrl();
}

async function downloadCurrentView() {
  const layers = [imageLayer, overlayLayer, nucleiLayer].filter((layer) => map.hasLayer(layer));
  await Promise.all(layers.map((layer) => layer.isLoading() && new Promise((resolve) => layer.once("load", resolve))));
  const legend = getLegendSections().map(({ kind, entries, ...section }) =>
    ({ ...section, entries: entries?.filter(({ name }) => !hiddenNames[kind].has(name)) }));
  downloadView(map, layers, { title: slide.name, background: slide.background, legend, scaleBar: computeScaleBar() });
}

const fitSlide = () => map.fitBounds(bounds, { padding: [24, 60] });
const [x, y, mpp] = ["x", "y", "mpp"].map((name) => parseFloat(initialQuery.get(name)));
map.setMinZoom(Math.max(Math.floor(map.getBoundsZoom(bounds)) - 1, slide.minZoom));
if (Number.isFinite(x + y + mpp) && mpp > 0) map.setView([y, x], -Math.log2(mpp));
else fitSlide();

const requestedLayer = initialQuery.get("layer") ?? slide.defaultLayer;
layerInput.value = Object.hasOwn(slide.layers, requestedLayer) ? requestedLayer : "none";
nucleiInput.checked = slide.nuclei.length > 0 && initialQuery.get("nuclei") !== "0";
if (slide.imageZoom !== null) setLayerUrl(imageLayer, buildTileUrl("image"));
drawLegend();
updateLayers();

map.on("moveend", updateScaleBarAndUrl);
new ResizeObserver(() => map.invalidateSize()).observe(getElement("map"));
getElement("layers").addEventListener("change", ({ target }) => {
  if (target.name === "layer") hiddenNames.classes.clear();
  drawLegend();
  updateLayers();
});
getElement("legend").addEventListener("change", ({ target }) => {
  hiddenNames[target.name][target.checked ? "delete" : "add"](target.value);
  updateLayers();
});
getElement("zoom-in").onclick = () => map.zoomIn();
getElement("zoom-out").onclick = () => map.zoomOut();
getElement("fit").onclick = fitSlide;
getElement("save").onclick = downloadCurrentView;
