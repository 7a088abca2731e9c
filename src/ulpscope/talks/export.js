// Every state of every slide was drawn ahead, and has an address. This only chooses which shows.
const talk = JSON.parse(document.getElementById("talk").textContent);
const piece = (number) => (0, eval)(`(${talk.pieces[number]})`); // JSON.parse would refuse Infinity
const built = new Map();
// The parts of Streamlit's look for charts that the pages' charts count on.
const words = { labelColor: "currentColor", titleColor: "currentColor", titleFontWeight: 400 };
const labels = { labelFlush: true, labelLimit: 100, labelOverlap: true, labelPadding: 16 };
const config = {
  font: "Source Sans",
  background: "transparent",
  padding: { bottom: 20 },
  title: { anchor: "start", color: "currentColor", subtitleColor: "currentColor", offset: 26 },
  axis: { ...words, ...labels, titlePadding: 16, ticks: false, domain: false, gridColor: "#8883" },
  legend: { ...words, padding: 8, symbolStrokeWidth: 4 },
  view: { stroke: null, continuousHeight: 350 },
  mark: { tooltip: { content: "encoding" } },
};

function drawChart(place) {
  const [spec, tables] = JSON.parse(place.dataset.chart);
  const datasets = {};
  for (const [name, number] of Object.entries(tables)) {
    const columns = Object.entries(piece(number));
    const row = (_, at) => Object.fromEntries(columns.map(([field, cells]) => [field, cells[at]]));
    datasets[name] = columns[0]?.[1].map(row) ?? [];
  }
  const whole = { ...piece(spec), datasets, width: "container" };
  return vegaEmbed(place, whole, { config, renderer: "svg", actions: false });
}

function build(address) {
  if (built.has(address)) return built.get(address);
  const page = document.body.appendChild(document.createElement("main"));
  Object.assign(page, { inert: true, innerHTML: talk.pages[address] });
  page.charts = [...page.querySelectorAll("[data-chart]")].map(drawChart);
  for (const parentElement of page.querySelectorAll("[data-component]")) {
    const [css, script, data] = JSON.parse(parentElement.dataset.component).map(piece);
    parentElement.insertAdjacentHTML("beforeend", `<style>${css}</style>`);
    new Function(script.replace("export default", "return"))()({ parentElement, data });
  }
  return built.set(address, page).get(address);
}

function keepOnly(addresses) {
  for (const [address, page] of built) {
    if (addresses.includes(address)) continue;
    page.charts.forEach(async (chart) => (await chart).finalize());
    page.remove();
    built.delete(address);
  }
}

async function show() {
  const address = location.hash in talk.pages ? location.hash : Object.keys(talk.pages)[0];
  const [old, page] = [document.querySelector("main:not([inert])"), build(address)];
  const focused = [...(old?.querySelectorAll("a") ?? [])].indexOf(document.activeElement);
  for (const each of built.values()) each.inert = each !== page;
  page.querySelectorAll("a")[focused]?.focus();
  // What one press leads to is built out of sight, the likeliest first, so that it shows at once.
  const likely = [".st-key-tour-next a", ".st-key-fix a", "[aria-current=true] + a", "a"];
  const near = likely.flatMap((links) => [...page.querySelectorAll(links)].map((a) => a.hash));
  keepOnly([address, ...near]);
  for (const each of new Set(near)) {
    await new Promise((resume) => setTimeout(resume, 50));
    if (page.isConnected && !page.inert) build(each);
  }
}

addEventListener("beforeprint", () => {
  keepOnly([]);
  talk.printed.forEach(build);
});
addEventListener("afterprint", show);
addEventListener("popstate", show); // "hashchange" comes later, and quick presses would be lost
document.fonts.load("1em 'Source Sans'").then(show); // a chart measures its text
