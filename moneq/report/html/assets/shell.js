// Draws each chart from the JSON inside it.
"use strict";

const CONFIG = {
  responsive: true,
  displayModeBar: false,
  typesetMath: false,
  showTips: false,
};

const AXIS = { gridcolor: "#edf0f3", linecolor: "#9aa5b1", zeroline: false, exponentformat: "none" };

const TEMPLATE = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#52606d" },
    hoverlabel: { bgcolor: "white", bordercolor: "#9aa5b1", font: { color: "#1f2933" }, namelength: -1 },
    showlegend: false,
    xaxis: AXIS,
    yaxis: AXIS,
  },
};

function takeFigure(element) {
  const figure = JSON.parse(element.textContent);
  element.replaceChildren();
  figure.layout.template = TEMPLATE;
  return figure;
}

for (const element of document.querySelectorAll(".chart")) {
  const { data, layout } = takeFigure(element);
  Plotly.newPlot(element, data, layout, CONFIG);
}
