// One tenant's page, and the changes to the tenant as a whole.

import { call, get, tenantPath } from "./api.js";
import { auditCard } from "./audit.js";
import { chart, periodsOf, SPANS, startOf } from "./chart.js";
import { change, field } from "./dialog.js";
import { badge, button, card, empty, fill, h, notice, redraw, row, small, titleBar } from "./dom.js";
import { limitGauges } from "./gauge.js";
import { keysCard } from "./keys.js";
import { overrideCard } from "./override.js";
import { Panel } from "./panel.js";
import { lockoutWarning, self } from "./signin.js";
import { statusBadges } from "./tenants.js";
import { withTiers } from "./tiers.js";
import { date } from "./time.js";

const about = (tenant, text) => h("p", {}, h("strong", {}, tenant), " ", text);

function changeTier({ tenant, tier }) {
  withTiers(tier, (tierSelect) => change({
    title: "Change the tier",
    verb: "Change tier",
    fields: [about(tenant, "and all its keys move to the new tier at once."), field("Tier", tierSelect)],
    submit: (values) => call("PATCH", tenantPath(tenant), values),
    done: "The tier is changed.",
  }));
}

function suspend({ tenant }) {
  change({
    title: "Suspend this tenant?",
    verb: "Suspend tenant",
    danger: true,
    fields: [about(tenant, "has every request refused until it is resumed. Its keys are kept."), lockoutWarning(tenant === self.tenant)],
    submit: () => call("PATCH", tenantPath(tenant), { suspended: true }),
    done: "The tenant is suspended.",
  });
}

function resume({ tenant }) {
  change({
    title: "Resume this tenant?",
    verb: "Resume tenant",
    fields: about(tenant, "can use its keys again at once."),
    submit: () => call("PATCH", tenantPath(tenant), { suspended: false }),
    done: "The tenant is active again.",
  });
}

function reset(tenant) {
  change({
    title: "Reset the counters?",
    verb: "Reset counters",
    danger: true,
    fields: about(tenant, "gets its whole budget back, daily and monthly quotas too. Usage records are kept."),
    submit: () => call("POST", `${tenantPath(tenant)}/reset`, {}),
    done: "The counters are reset.",
  });
}

function drawSummary(t) {
  return [
    h("div", { class: "spread" },
      row(statusBadges(t), badge(`${t.tier} tier`), small(t.created_at && ["Since ", date(t.created_at), " · "], `Billing day ${t.billing_day}`)),
      row(button("Change tier", () => changeTier(t)), t.suspended ? button("Resume", () => resume(t)) : button("Suspend", () => suspend(t), { class: "bad" }))),
    t.suspended && notice("bad", "This tenant is suspended: all its requests are refused."),
  ];
}

const OWN_LIMITS = "All its keys share these. A key can also run out by itself: see Limits in its row.";

function limitsCard(tenant) {
  const panel = new Panel(() => get("/limits", { tenant }), ({ items }) => [limitGauges(items), h("p", {}, small(OWN_LIMITS))], { every: 3 });
  return card("Limits", panel.element, button("Reset counters", () => reset(tenant)));
}

function usageCard(tenant) {
  let span = SPANS.hours;
  const load = async () => {
    const { items } = await get("/usage", { tenant, per: "tenant", by: span.by, from: new Date(startOf(span)).toISOString() });
    return { span, periods: periodsOf(items, span) };
  };
  const panel = new Panel(load, (usage) => chart(usage.periods, usage.span), { every: 30 });
  const choices = Object.values(SPANS).map((choice) => button(choice.name, ({ target }) => {
    span = choice;
    for (const other of choices) other.ariaPressed = other === target;
    panel.refresh();
  }, { "aria-pressed": String(choice === span) }));
  return card("Usage", panel.element, choices);
}

export function tenantPage(id) {
  const details = h("div", { class: "stack" });
  const override = h("div");
  const load = () => get(tenantPath(id)).catch((error) => (error.status === 404 ? null : Promise.reject(error)));
  const summary = new Panel(load, (t) => {
    if (!t) return h("div", { class: "card" }, empty("There is no such tenant. ", h("a", { href: "#/tenants" }, "Search the tenants")));
    redraw(override, overrideCard(t));
    // The other panels start only once the tenant is known to exist.
    if (!details.hasChildNodes()) fill(details, h("div", { class: "columns" }, limitsCard(id), usageCard(id)), keysCard(id), override, auditCard(id));
    return drawSummary(t);
  }, { every: 30 });
  summary.element.className = "stack";
  return [titleBar(id), summary.element, details];
}
