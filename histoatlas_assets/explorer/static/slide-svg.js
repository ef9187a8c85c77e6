// Export the slide viewer as an SVG: one raster image per layer, with a vector scale bar and legend.
import { AXIS_COLOUR, FOREGROUND, appendElement, createSvg, downloadSvg, drawText } from "./svg.js";

const LINE_PX = 22, MARGIN_PX = 12, LEGEND_WIDTH_PX = 280;

function renderLayerToDataUrl(layer, viewport) {
  const [width, height] = [viewport.width, viewport.height].map((side) => Math.round(side * devicePixelRatio));
  const canvas = Object.assign(document.createElement("canvas"), { width, height }), context = canvas.getContext("2d");
  context.filter = getComputedStyle(layer.getContainer()).filter;
  // During a zoom, the layer also holds the tiles of the previous level, below the new ones.
  const topLevel = [...layer.getContainer().children].sort((a, b) => b.style.zIndex - a.style.zIndex)[0];
  for (const tile of topLevel.querySelectorAll(".leaflet-tile-loaded")) {
    const { left, top, right, bottom } = tile.getBoundingClientRect();
    const [x, y, xEnd, yEnd] = [left - viewport.left, top - viewport.top, right - viewport.left, bottom - viewport.top]
      .map((edge) => Math.round(edge * devicePixelRatio));
    context.drawImage(tile, x, y, xEnd - x, yEnd - y);
  }
  return canvas.toDataURL();
}

export function downloadView(map, layers, { title, background, legend, scaleBar }) {
  const viewport = map.getContainer().getBoundingClientRect(), { width, height } = viewport;
  const size = [width + (legend.length ? LEGEND_WIDTH_PX : 0), height + LINE_PX + MARGIN_PX];
  const svg = createSvg({ width: size[0], height: size[1], viewBox: `0 0 ${size.join(" ")}` });
  const drawRectangle = (x, y, width, height, fill, attributes) => appendElement(svg, "rect", { x, y, width, height, fill, ...attributes });
  const drawLabel = (text, x, y, options) => drawText(svg, text, x, y, { fill: FOREGROUND, ...options });

  drawRectangle(0, 0, ...size, "#fff");
  drawRectangle(0, 0, width, height, background);
  for (const layer of layers) {
    // Some vector editors support only xlink:href, not href.
    appendElement(svg, "image", { width, height })
      .setAttributeNS("http://www.w3.org/1999/xlink", "xlink:href", renderLayerToDataUrl(layer, viewport));
  }
  const footerY = height + (LINE_PX + MARGIN_PX) / 2;
  drawLabel(title, MARGIN_PX, footerY);
  drawRectangle(width - scaleBar.width, footerY - 2, scaleBar.width, 4, FOREGROUND, { id: "scale" });
  drawLabel(scaleBar.label, width - scaleBar.width - 8, footerY, { anchor: "end" });

  const x = width + MARGIN_PX + 4;
  let y = LINE_PX;
  for (const { title: heading, entries, colourRamp } of legend) {
    drawLabel(heading, x, y, { bold: true });
    for (const entry of entries ?? []) {
      y += LINE_PX;
      drawRectangle(x, y - 6, 12, 12, entry.colour, { stroke: AXIS_COLOUR });
      drawLabel(entry.label, x + 20, y);
    }
    if (colourRamp) {
      y += LINE_PX;
      drawLabel("0%", x, y);
      colourRamp.forEach((colour, index) => drawRectangle(x + 26 + 10 * index, y - 5, 10, 10, colour));
      drawLabel("100%", x + 32 + 10 * colourRamp.length, y);
    }
    y += 1.5 * LINE_PX;
  }
  downloadSvg(svg, title);
}
