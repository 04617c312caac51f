// Figures as text, and plots. Whatever the server sends becomes text nodes, and never markup.

export const count = (value) => Math.round(value).toLocaleString("en");
export const short = (value) => value.toLocaleString("en", { notation: "compact" });
export const size = (bytes) => (bytes < 2 ** 30 ? `${count(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(2)} GiB`);

export function time(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [length, unit] = units.find(([length]) => seconds >= length) ?? [0.001, "ms"];
  return `${(seconds / length).toLocaleString("en", { maximumSignificantDigits: 3 })} ${unit}`;
}

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.append(text);
  return made;
}

// Each of the two `series` gives a sample's value, or NaN if it has none. The latest is on the right.
export function plot(svg, samples, series, format) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, top, bottom] = [52, 6, height - 18];
  const most = Math.max(0, ...series.flatMap((value) => samples.map(value)).filter(Number.isFinite)) || 1;
  const power = 10 ** Math.floor(Math.log10(most));
  const ceiling = power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= most * 0.999);
  const span = Math.max(60, samples.reduce((sum, sample) => sum + sample.seconds, 0));
  const y = (value) => bottom - ((bottom - top) * value) / ceiling;

  const path = (value) => {
    let [age, steps, isJoined] = [0, "", false];
    for (const sample of samples.toReversed()) {
      const [x, found] = [width - ((width - left) * age) / span, value(sample)];
      if (Number.isFinite(found)) steps += `${isJoined ? "L" : "M"}${x} ${y(found)}h0`;
      [age, isJoined] = [age + sample.seconds, Number.isFinite(found)];
    }
    return steps;
  };
  svg.replaceChildren(
    ...[0, ceiling / 2, ceiling].flatMap((value) => [
      shape("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
    ]),
    shape("text", { x: left, y: height }, `${time(Math.round(span / 30) * 30)} ago`),
    shape("text", { x: width, y: height, "text-anchor": "end" }, "now"),
    shape("path", { class: "second", d: path(series[1]) }),
    shape("path", { class: "first", d: path(series[0]) }),
  );
}
