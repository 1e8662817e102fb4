"use strict";

const REFRESH_MS = 2000;
const MOST_SLOTS = 32;
const REASONS = {
  oom: ["out of memory", "bad"],
  crashed: ["crashed", "bad"],
  died_warm: ["died while warm", "bad"],
  timeout: ["timed out", "warn"],
  lifetime: ["reached its lifetime", "muted"],
  idle: ["idle too long", "muted"],
  described: ["asked for its packages", "muted"],
  asleep: ["put to sleep", "muted"],
};

const $ = (id) => document.getElementById(id);
const reason = (name) => REASONS[name] ?? [name.replaceAll("_", " "), "muted"];
const number = (value) => value.toLocaleString("en");
const mebibytes = (bytes) => `${number(Math.round(bytes / 2 ** 20))} MiB`;

// Strings among the children become text nodes. Nothing on this page is ever parsed as HTML.
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function duration(seconds) {
  const [size, unit] =
    seconds < 1 ? [0.001, "ms"] : seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${Number((seconds / size).toPrecision(seconds / size < 100 ? 2 : 3))} ${unit}`;
}

const age = (seconds) => duration(Math.max(1, Math.round(seconds)));

function drawSlots(id, full, coming, total) {
  const count = Math.min(total, MOST_SLOTS);
  const slots = Array.from({ length: count }, (_, index) => {
    const place = (index * total) / count;
    return element("i", place < full ? "full" : place < full + coming ? "coming" : "");
  });
  $(id).replaceChildren(...slots);
}

function drawTiles({ stats, tenant, warm_size, memory_limit, cells }) {
  const about = [stats.backend, `${mebibytes(memory_limit)} a sandbox`, tenant && `signed in as ${tenant}`];
  $("engine").textContent = about.filter(Boolean).join(" · ");
  $("warm").textContent = `${stats.warm} of ${warm_size}`;
  drawSlots("warm-slots", stats.warm, stats.starting, warm_size);
  $("warm-note").textContent = `${stats.starting} starting · ${number(stats.started)} started in all`;
  $("leased").textContent = `${stats.leased} of ${stats.max_sessions}`;
  drawSlots("leased-slots", stats.leased, 0, stats.max_sessions);
  $("leased-note").textContent = `${stats.waiting} waiting · ${number(stats.leases)} leased in all`;
  $("cells").textContent = number(stats.cells);
  $("cells-note").textContent = cells.length ? `latest median ${duration(cells.at(-1).p50)}` : "none lately";
  $("destroyed").textContent = number(stats.destroyed);
  const ends = Object.entries(stats.ends).sort((a, b) => b[1] - a[1]);
  const tallies = ends.map(([name, n]) => `${number(n)} ${reason(name)[0]}`.replaceAll(" ", "\u00a0"));
  $("reasons").textContent = tallies.join(", ") || "none yet";
  $("failure").hidden = !stats.last_failure;
  $("failure").textContent = `Failed starts: ${stats.start_failures}. The last: ${stats.last_failure}`;
}

// The scale is logarithmic: a warm cell and a timeout are four powers of ten apart.
function drawChart(svg, points, { now, span }) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, top, bottom] = [48, 8, height - 20];
  const shown = [60, 120, 300].find((seconds) => !(now - points[0]?.time > seconds)) ?? span;
  const power = (seconds) => Math.log10(Math.max(seconds, 1e-4));
  const low = Math.floor(Math.min(-3, ...points.map((point) => power(point.p50))));
  const high = Math.ceil(Math.max(-1, ...points.map((point) => power(point.p95))));
  const x = (time) => width - ((now - time) / shown) * (width - left);
  const y = (exponent) => bottom - ((exponent - low) / (high - low)) * (bottom - top);
  const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);
  const parts = [
    label(left, height - 2, "start", `${duration(shown)} ago`),
    label(width, height - 2, "end", "now"),
  ];
  for (let exponent = low; exponent <= high; exponent++) {
    parts.push(shape("line", { x1: left, x2: width, y1: y(exponent), y2: y(exponent) }));
    parts.push(label(left - 7, y(exponent) + 4, "end", duration(10 ** exponent)));
  }
  for (const series of ["p95", "p50"]) {
    let d = "";
    points.forEach((point, index) => {
      const [cx, cy] = [x(point.time), y(power(point[series]))];
      d += `${index && point.time - points[index - 1].time <= 30 ? "L" : "M"}${cx},${cy}`;
      const tip = shape("title", {}, `${duration(point[series])}, of ${number(point.count)}`);
      parts.push(shape("circle", { cx, cy, r: 2.4, class: series }, tip));
    });
    parts.push(shape("path", { d, class: series }));
  }
  svg.replaceChildren(...parts);
}

function drawRows(id, items, empty, cellsOf) {
  const rows = items.map((item) => {
    const key = Object.assign(element("td", "key", item.name), { title: item.name });
    return element("tr", "", key, ...cellsOf(item).map((cell) => element("td", "", cell)));
  });
  const nothing = Object.assign(element("td", "muted", empty), { colSpan: 3 });
  $(id).replaceChildren(...(rows.length ? rows : [element("tr", "", nothing)]));
}

function memoryBar(bytes, limit) {
  if (bytes === null) return element("span", "muted", "unknown");
  const fill = element("i", bytes > 0.8 * limit ? "bad" : "good");
  fill.style.width = `${(100 * bytes) / limit}%`;
  return element("span", "", element("span", "bar", fill), mebibytes(bytes));
}

function draw(data) {
  drawTiles(data);
  drawChart($("cell-chart"), data.cells, data);
  drawChart($("wait-chart"), data.waits, data);
  drawRows("usage", data.usage.map((row) => ({ ...row, name: row.tenant })), "", (row) => [
    element("span", row.leased >= row.max_sessions ? "warn" : "", `${row.leased} of ${row.max_sessions}`),
    element("span", row.waiting ? "warn" : "", number(row.waiting)),
    mebibytes(row.reserved_memory),
    number(row.cells),
    duration(row.cpu_seconds),
    mebibytes(row.peak_memory),
  ]);
  drawRows("sessions", data.sessions, "No session is open.", (session) => [
    session.busy
      ? element("span", "pill good", "running")
      : element("span", "muted", `idle ${age(session.idle_seconds)}`),
    memoryBar(session.memory, session.memory_limit),
  ]);
  drawRows("ends", data.ends, "Nothing has ended yet.", (end) => [
    element("span", `pill ${reason(end.reason)[1]}`, reason(end.reason)[0]),
    element("span", "muted", `${age(data.now - end.time)} ago`),
  ]);
}

async function call(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}`, "Content-Type": "application/json" };
  const reply = await fetch(path, { ...options, headers });
  const body = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(body.error.message), { status: reply.status });
  return body;
}

function showLink(text, tone) {
  Object.assign($("link"), { textContent: text, className: `pill ${tone}`, hidden: !text });
}

function askForToken(refusal) {
  delete sessionStorage.token;
  [$("board").hidden, $("sign-in").hidden, $("refusal").textContent] = [true, false, refusal];
  showLink("", "");
  $("token").focus();
}

let timer;
async function refresh() {
  if (!sessionStorage.token) return askForToken("");
  if (!/^[!-~]+$/.test(sessionStorage.token)) return askForToken("That token is wrong.");
  try {
    const data = await call("dashboard.json", { signal: AbortSignal.timeout(15000) });
    [$("board").hidden, $("sign-in").hidden] = [false, true];
    draw(data);
    showLink("live", "good");
  } catch (error) {
    if (error.status === 401) return askForToken("That token is wrong.");
    showLink(error.status ? error.message : "no answer from the service", "bad");
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MS);
}

let running;
async function run() {
  if (running) return running.abort(); // hanging up stops the cell
  running = new AbortController();
  $("run").textContent = "Stop";
  $("verdict").replaceChildren(element("span", "pill muted", "running"));
  try {
    const body = JSON.stringify({ code: $("code").value });
    const result = await call("v1/run", { method: "POST", body, signal: running.signal });
    const pictures = result.images.map(({ mime, data }) =>
      Object.assign(element("img", ""), { src: `data:${mime};base64,${data}`, alt: "The cell's plot" }),
    );
    const verdict = `${reason(result.status)[0]} · ${duration(result.seconds)}`;
    $("verdict").replaceChildren(element("span", `pill ${result.ok ? "good" : "bad"}`, verdict));
    $("output").replaceChildren(element("pre", "", result.text), ...pictures);
  } catch (error) {
    $("verdict").replaceChildren();
    $("output").replaceChildren(element("pre", "bad", running.signal.aborted ? "Stopped." : error.message));
  }
  running = undefined;
  $("run").textContent = "Run";
}

// The address that `kernelpool serve` prints has the token after "#", which no server is sent.
function start() {
  const token = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (token) {
    sessionStorage.token = token;
    history.replaceState(null, "", location.pathname);
  }
  refresh();
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  [sessionStorage.token, $("token").value] = [$("token").value.trim(), ""];
  refresh();
});
$("try").addEventListener("submit", (event) => {
  event.preventDefault();
  run();
});
$("code").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !running) run();
});
addEventListener("hashchange", start);
start();
