// Helpers to create SVG elements, fit text and download an SVG. Labels are always set as text, never as markup.
export const FOREGROUND = "#1d1b2a", AXIS_COLOUR = "#b9b6c8", LINE_HEIGHT_PX = 20;
const MUTED = "#666379";
const FONT = 'Inter, system-ui, "Segoe UI", Helvetica, Arial, sans-serif', FONT_SIZE_PX = 12;
const MAX_LINES = 4, BOLD_WIDTH_FACTOR = 1.15;

export function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) if (value !== undefined) node.setAttribute(name, value);
  return node;
}

// Append an element in the namespace of its parent, HTML or SVG.
export function appendElement(parent, tag, attributes = {}, text = "") {
  const node = setAttributes(document.createElementNS(parent.namespaceURI, tag), attributes);
  node.textContent = text;
  return parent.appendChild(node);
}

export function createSvg(attributes) {
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  return setAttributes(svg, { "font-family": FONT, "font-size": FONT_SIZE_PX, ...attributes });
}

const measuringContext = document.createElement("canvas").getContext("2d");
measuringContext.font = `${FONT_SIZE_PX}px ${FONT}`;
export const measureWidth = (text) => measuringContext.measureText(text).width;
export const measureMaxWidth = (texts) => Math.max(0, ...texts.map(measureWidth));

// Remove characters from the middle, because long names usually differ at their ends.
function truncateText(text, maxWidth) {
  const characters = [...text];
  let truncated = text;
  for (let count = Math.min(characters.length, maxWidth / 3) >> 1; measureWidth(truncated) > maxWidth && count > 0; count--) {
    truncated = `${characters.slice(0, count).join("")}…${characters.slice(-count).join("")}`;
  }
  return truncated;
}

// Break after a space if possible, otherwise after a slash or an underscore. The last line takes the remaining text.
export function wrapText(text, maxWidth, maxLines = MAX_LINES) {
  if (measureWidth(text) <= maxWidth || maxLines === 1) return [text];
  const findLastBreak = (pattern) =>
    [...text.matchAll(pattern)].findLast(({ index }) => index && measureWidth(text.slice(0, index + 1)) <= maxWidth);
  const lineBreak = findLastBreak(/ /g) ?? findLastBreak(/[_/]/g);
  if (!lineBreak) return [text];
  const end = lineBreak.index + 1;
  return [text.slice(0, end), ...wrapText(text.slice(end), maxWidth, maxLines - 1)];
}

export function drawText(parent, text, x, y, { anchor, fill = MUTED, maxWidth = Infinity, bold, transform } = {}) {
  const truncated = truncateText(text, maxWidth);
  const attributes = { x, y, dy: "0.35em", fill, transform, "text-anchor": anchor, "font-weight": bold && 600 };
  const node = appendElement(parent, "text", attributes, truncated);
  if (truncated !== text) appendElement(node, "title", {}, text);
  return node;
}

// Draw lines from wrapText(), centred vertically on y. They form one <text> element, so that the label can be searched
// and edited as one string wherever the available fonts make it wrap.
export function drawLines(parent, lines, x, y, { lineHeight, maxWidth, ...style }) {
  const node = drawText(parent, "", x, y, style);
  lines.forEach((line, index) => {
    const truncated = truncateText(line, maxWidth);
    const trailingSpace = style.anchor === "end" && line.endsWith(" ") ? measureWidth(" ") : 0;
    const position = { x: x + trailingSpace, y: y + (index - (lines.length - 1) / 2) * lineHeight, dy: "0.35em" };
    const span = appendElement(node, "tspan", position, truncated);
    if (truncated !== line) appendElement(span, "title", {}, line);
  });
}

// Add the margin and the heading that a chart needs outside its page.
function addHeading(svg, heading) {
  const viewBox = svg.viewBox.baseVal, maxWidth = viewBox.width / BOLD_WIDTH_FACTOR, lines = wrapText(heading, maxWidth);
  const x = -LINE_HEIGHT_PX, y = -(lines.length + 1.5) * LINE_HEIGHT_PX;
  const width = viewBox.width + 2 * LINE_HEIGHT_PX, height = viewBox.height - y + LINE_HEIGHT_PX;
  setAttributes(svg, { width, height, viewBox: `${x} ${y} ${width} ${height}` });
  setAttributes(svg.querySelector("rect"), { x, y, width, height });
  drawLines(svg, lines, 0, y + (lines.length / 2 + 0.8) * LINE_HEIGHT_PX, { lineHeight: LINE_HEIGHT_PX, fill: FOREGROUND, maxWidth, bold: true });
}

export function downloadSvg(svg, title, heading) {
  const copy = svg.cloneNode(true);
  if (heading) addHeading(copy, heading);
  copy.querySelector(".hover-marker")?.remove();
  for (const link of copy.querySelectorAll("a")) link.replaceWith(...link.childNodes);
  // A name can contain control characters, most of which XML cannot represent.
  const text = new XMLSerializer().serializeToString(copy).replace(/[\0-\x08\v\f\x0e-\x1f]/g, " ");
  const href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  const fileName = title.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 100).replace(/^-|-$/g, "");
  Object.assign(document.createElement("a"), { href, download: `${fileName}.svg` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10_000);
}
