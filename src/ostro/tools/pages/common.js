// Shared by the pages. Text goes in through text nodes, or escaped where Plotly would read it as markup.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const main = document.querySelector("main");
const COLOURS = ["#2457c5", "#e0701a", "#1f9461", "#c43c63", "#7a54c7", "#0f9bb3", "#8a6d1d", "#667085"];

const colour = (index) => COLOURS[index % COLOURS.length];
// When the colours run out, they come round again with another dash.
const dash = (index) => ["solid", "dash", "dot"][Math.floor(index / COLOURS.length) % 3];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const escaped = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const heading = (title, ...controls) => element("div", "bar", element("h2", "", title), ...controls);
const figure = (label, value, note) =>
  element("div", "card", element("div", "note", label), element("div", "value", value), element("div", "note", note));

function table(header, rows) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element("table", "", row("th", header), ...rows.map((cells) => row("td", cells)));
}

function choice(labels, onChoice) {
  const buttons = labels.map((label) => element("button", "", label));
  const press = (chosen) => buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
  buttons.forEach((button, index) => (button.onclick = () => (press(index), onChoice(index))));
  press(0);
  return element("span", "choice", ...buttons);
}

function menu(labels, onChoice) {
  const select = element("select", "", ...labels.map((label) => element("option", "", label)));
  select.onchange = () => onChoice(select.selectedIndex);
  return select;
}

function card(parent, title, className = "") {
  const area = element("div");
  parent.append(element("div", `card ${className}`, element("h3", "", title), area));
  return area;
}

function draw(area, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: "#eef0f3", zeroline: false, automargin: true, exponentformat: "power" };
  const base = {
    height: 220,
    margin: { l: 8, r: 8, t: 8, b: 8 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#475467" },
    showlegend: false,
    legend: { orientation: "h", yanchor: "bottom", y: 1.01 },
    hoverlabel: { namelength: -1 },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
  Plotly.react(area, traces, { ...base, ...layout }, { responsive: true, displayModeBar: false });
}
