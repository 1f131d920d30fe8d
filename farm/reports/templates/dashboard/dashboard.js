// Adds keyboard moves, the points of trends and the overlay of two runs. Text is only ever set as text.
"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const shown = (value) => String(Number(value.toPrecision(6)));

function add(parent, tag, attributes, text = "") {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

// A grid or a chart is one stop for the Tab key, and the arrow keys move inside it.
function moveWithKeys(root, first, next) {
  let stop = first;
  stop.tabIndex = 0;
  root.addEventListener("focusin", ({ target }) => {
    stop.tabIndex = -1;
    (stop = target).tabIndex = 0;
  });
  root.addEventListener("keydown", (event) => {
    const target = event.altKey || event.ctrlKey || event.metaKey ? null : next(event.key, event.target);
    if (target) {
      event.preventDefault();
      target.focus();
    }
  });
}

function along(links, key, link) {
  const index = links.indexOf(link);
  return { ArrowLeft: links[index - 1], ArrowRight: links[index + 1], Home: links[0], End: links.at(-1) }[key];
}

function setUpGrid(table) {
  const links = all("tbody a", table);
  for (const link of links) link.tabIndex = -1;
  moveWithKeys(table, links[0], (key, link) => {
    const side = { ArrowUp: "previousElementSibling", ArrowDown: "nextElementSibling" }[key];
    if (!side) return along(all("a", link.closest("tr")), key, link);
    for (let row = link.closest("tr")[side]; row; row = row[side]) {
      const found = row.cells[link.parentElement.cellIndex].firstElementChild;
      if (found) return found;
    }
  });
  // On a narrow screen, the latest runs are the ones to see.
  table.parentElement.scrollLeft = table.scrollWidth;
}

// A stage's table of runs is also the data behind its charts.
function runsOf(stage) {
  return all(".runs tbody tr", stage).reverse().map((row) => ({
    status: row.className,
    label: [...row.cells].slice(0, 4).map((cell) => cell.textContent).filter(Boolean).join(" · "),
    report: row.cells[0].querySelector("a")?.getAttribute("href"),
    anchor: `#${row.id}`,
  }));
}

function setUpTrend(figure, runs) {
  const svg = figure.querySelector("svg"), readout = figure.querySelector(".readout");
  const points = JSON.parse(figure.dataset.points).map(([index, x, y, value, outside]) => ({ run: runs[index], x, y, value, outside }));
  const links = points.map(({ run, x, y, value, outside }) => {
    const label = `${shown(value)}: ${run.label}`, kind = `${run.status}${outside ? " outside" : ""}`;
    const link = add(svg, "a", { href: run.report ?? run.anchor, class: kind, tabindex: -1, "aria-label": label });
    add(link, "circle", { cx: x, cy: y, r: run.status !== "passed" ? 3.5 : points.length > 100 ? 1.3 : 2.5 });
    return link;
  });
  let current = links.at(-1);
  function show(index) {
    const { run, value } = points[index];
    current.classList.remove("current");
    (current = links[index]).classList.add("current");
    readout.replaceChildren();
    add(readout, "b", {}, shown(value));
    readout.append(` · ${run.label} · `);
    add(readout, "a", { href: run.report ?? run.anchor, tabindex: -1 }, run.report ? "report" : "details");
  }
  function showNearest(event) {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    show(points.reduce((best, point, index) => (Math.abs(point.x - x) < Math.abs(points[best].x - x) ? index : best), 0));
  }
  svg.addEventListener("pointermove", showNearest);
  svg.addEventListener("pointerdown", showNearest);
  // A listener for focus on the svg itself would make it a stop for the Tab key.
  figure.addEventListener("focusin", ({ target }) => links.includes(target) && show(links.indexOf(target)));
  moveWithKeys(figure, current, (key, link) => along(links, key, link));
  show(links.length - 1);
}

// This lays out an axis as drawing.py's Scale does.
function scale(values, start, end, least = 1e-300) {
  let low = Math.min(...values), high = Math.max(...values);
  if (high - low <= 1e-9 * Math.abs(high)) {
    const margin = Math.abs(high) * 0.05 || 1;
    [low, high] = [low - margin, high + margin];
  }
  const at = (value) => start + ((value - low) / (high - low)) * (end - start);
  const rough = Math.max((high - low) / 5, least), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
  at.ticks = [];
  for (let number = Math.ceil(low / gap); number <= high / gap; number++) at.ticks.push(number * gap);
  return at;
}

function drawCurves(svg, lines, alsoShown = []) {
  const [left, right, top, bottom] = JSON.parse(svg.dataset.frame), everything = Object.values(lines).flat();
  svg.replaceChildren();
  svg.parentElement.hidden = !everything.length;
  if (!everything.length) return;
  const x = scale(everything.map(([step]) => step), left, right, 1);
  const y = scale([...everything.map(([, value]) => value), ...alsoShown], bottom, top);
  for (const tick of y.ticks) {
    add(svg, "path", { class: "rule", d: `M${left} ${y(tick)}H${right}` });
    add(svg, "text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, shown(tick));
  }
  for (const tick of x.ticks) add(svg, "text", { x: x(tick), y: bottom + 16, "text-anchor": "middle" }, shown(tick));
  for (const [kind, points] of Object.entries(lines)) {
    add(svg, "polyline", { class: kind, points: points.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") });
    for (const [step, value] of points.length < 12 ? points : []) add(svg, "circle", { class: kind, cx: x(step), cy: y(value), r: 2.5 });
  }
}

// curves.py describes the format.
function unpack(stored, run, series) {
  const [, grid, packed, ...extremes] = stored.runs[run]?.find(([name]) => stored.names[name] === series) ?? [];
  if (!packed) return [];
  const values = new Float32Array(Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0)).buffer);
  const points = [...stored.steps[grid].map((step, index) => [step, values[index]]), ...extremes];
  return points.filter(([, value]) => Number.isFinite(value)).sort((one, other) => one[0] - other[0]);
}

function setUpOverlay(section, runs, stored) {
  const [one, other, series] = all("select", section), [curves, gaps] = all("svg", section);
  for (const select of [one, other]) {
    runs.forEach((run, index) => select.prepend(new Option(run.label, index)));
    select.value = select.dataset.first;
  }
  series.append(...stored.names.map((name) => new Option(name, name)));
  function draw() {
    const [points, original] = [one, other].map((select) => unpack(stored, select.value, series.value));
    const expected = new Map(original), shared = points.filter(([step]) => expected.get(step));
    drawCurves(curves, { original, points });
    drawCurves(gaps, { points: shared.map(([step, value]) => [step, (100 * (value - expected.get(step))) / Math.abs(expected.get(step))]) }, [0]);
    const note = section.querySelector(".readout");
    note.replaceChildren();
    for (const [name, select, curve] of [["A", one, points], ["B", other, original]]) {
      const [step, value] = curve.at(-1) ?? [], run = runs[select.value];
      note.append(curve.length ? `Run ${name} ends at step ${step} with ${shown(value)} (` : `Run ${name} has no ${series.value} (`);
      add(note, "a", { href: run.report ?? run.anchor }, run.report ? "report" : "details");
      note.append("). ");
    }
  }
  section.addEventListener("change", draw);
  draw();
}

all(".nights").forEach(setUpGrid);
all(".stage").forEach((stage, index) => {
  for (const row of all(".runs tbody tr", stage)) row.id = `${row.dataset.run}-${index}`;
  const runs = runsOf(stage);
  for (const figure of all(".trend", stage)) setUpTrend(figure, runs);
  for (const section of all(".overlay", stage)) setUpOverlay(section, runs, CURVES[index]);
});
for (const section of all(".gpu")) {
  const runs = JSON.parse(section.dataset.runs);
  for (const figure of all(".trend", section)) setUpTrend(figure, runs);
}
// The grid names only a run, which here means its first stage that did not pass.
const named = all(".runs tbody tr").filter((row) => `#${row.dataset.run}` === location.hash);
if (named.length) location.replace(`#${(named.find((row) => row.className !== "passed") ?? named[0]).id}`);
// A nightly that has stopped would otherwise look green for ever.
for (const note of all("[data-started]")) {
  const days = Math.floor((Date.now() / 1000 - note.dataset.started) / 86400);
  note.hidden = days < 2;
  note.textContent = `The latest run on this page began ${days} days ago.`;
}
