// Timelines share one range of time. Each change of it, or of their width, reduces their bins
// anew to the lowest, mean and highest of each pixel.
"use strict";

function unpack({ bdata }) {
  return new Float32Array(Uint8Array.from(atob(bdata), (char) => char.charCodeAt(0)).buffer);
}

// Runs of pixels that have a reading, each as [start, end, low, mean, high].
function pixelRuns({ low, mean, high }, [start, end], [from, to], pixels) {
  const width = (end - start) / mean.length;
  const first = Math.max(Math.floor((from - start) / width), 0);
  const last = Math.min(Math.ceil((to - start) / width), mean.length);
  const step = Math.max((to - from) / width / pixels, 1);
  const runs = [[]];
  for (let pixel = 0, bin = first; bin < last; pixel++) {
    const [left, right] = [bin, Math.min(first + Math.round((pixel + 1) * step), last)];
    let [lowest, sum, count, highest] = [Infinity, 0, 0, -Infinity];
    for (; bin < right; bin++) {
      if (Number.isNaN(mean[bin])) continue;
      lowest = Math.min(lowest, low[bin]);
      highest = Math.max(highest, high[bin]);
      sum += mean[bin];
      count++;
    }
    if (count) {
      runs.at(-1).push([start + left * width, start + right * width, lowest, sum / count, highest]);
    } else if (runs.at(-1).length) {
      runs.push([]);
    }
  }
  return runs;
}

function traces(curve, runs) {
  const [band, line] = [{ x: [], y: [] }, { x: [], y: [], customdata: [] }];
  const add = (trace, x, y) => (trace.x.push(x), trace.y.push(y));
  for (const run of runs) {
    for (const [start, end, low, mean, high] of run) {
      for (const x of [start, end]) {
        add(band, x, curve.floor === undefined ? high : curve.floor + 0.8 * mean);
        add(line, x, mean);
        line.customdata.push([low, high]);
      }
    }
    for (const [start, end, low] of [...run].reverse()) {
      for (const x of [end, start]) add(band, x, curve.floor ?? low);
    }
    add(band, null, null);
    add(line, null, null);
    line.customdata.push([]);
  }
  const common = { mode: "lines", name: curve.name, visible: !curve.isHidden };
  const [fill, edge] = curve.floor === undefined ? ["24", "66"] : ["cc", "ff"];
  // Its outline keeps a spike of one pixel in sight.
  const outline = { color: curve.colour + edge, width: 0.7, simplify: false };
  const area = { fill: "toself", fillcolor: curve.colour + fill, line: outline, hoverinfo: "skip" };
  const stroke = { color: curve.colour, width: 1.5 };
  return {
    band: { ...common, ...band, ...area },
    line: { ...common, ...line, line: stroke, hovertemplate: curve.hover },
  };
}

const timelines = [...document.querySelectorAll(".timeline")].map((element) => {
  const { curves, layout, span } = takeFigure(element);
  for (const curve of curves) {
    curve.mean = unpack(curve.mean);
    curve.low = curve.low ? unpack(curve.low) : curve.mean;
    curve.high = curve.high ? unpack(curve.high) : curve.mean;
  }
  return { element, curves, layout, span };
});
let zoomed = null;

function draw({ element, curves, layout, span }) {
  const range = zoomed ?? span;
  const pixels = Math.max(element.clientWidth - layout.margin.l - layout.margin.r, 1);
  const all = curves.map((curve) => traces(curve, pixelRuns(curve, span, range, pixels)));
  // A region's lane has a floor, and no line.
  const lines = all.filter((_, number) => curves[number].floor === undefined).map((t) => t.line);
  const fresh = structuredClone(layout);
  fresh.xaxis.range = [...range];
  const config = { ...CONFIG, doubleClick: "autosize" };
  return Plotly.react(element, [...all.map((t) => t.band), ...lines], fresh, config);
}

for (const timeline of timelines) {
  const { element, curves } = timeline;
  draw(timeline);
  element.on("plotly_relayout", (change) => {
    if (!Object.keys(change).some((key) => key.startsWith("xaxis") || key === "autosize")) return;
    if (change.autosize) return draw(timeline);
    zoomed = change["xaxis.autorange"] ? null : [...element.layout.xaxis.range];
    timelines.forEach(draw);
  });
  element.parentElement.querySelectorAll(".legend button").forEach((button, number) => {
    button.addEventListener("click", () => {
      curves[number].isHidden = !curves[number].isHidden;
      button.setAttribute("aria-pressed", !curves[number].isHidden);
      draw(timeline);
    });
  });
}
