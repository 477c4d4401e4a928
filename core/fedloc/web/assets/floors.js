// The floors of a site, as the pages list them.
import { same } from "./common.js";

export const isOn = (level, building, floor) => same(level.floor, floor) && (!level.building || same(level.building, building));
export const title = (level) =>
  level.name || [["Building", level.building], ["Floor", level.floor]].filter(([, label]) => (label ?? "") !== "").map((pair) => pair.join(" ")).join(", ") || "Site";
export const key = (level) => JSON.stringify([level.building, level.floor]);

/** Gives a plan its `aspect`, which is height over width. */
export async function measure(plan) {
  const image = new Image();
  image.src = plan.image;
  await image.decode().catch(() => {});
  plan.aspect = image.naturalHeight / image.naturalWidth || 1;
  return image.naturalWidth > 0;
}

/** The site file's floors and then the model's others, each with the model's places on it. */
export async function levelsOf(world) {
  await Promise.all(world.site.floors.filter((level) => level.plan).map((level) => measure(level.plan)));
  // A floor that names no building is that floor of each building that the model knows.
  const buildings = [...new Set(world.levels.map(([building]) => building))];
  const inBuilding = (level, building) => ({ ...level, building, name: level.name && buildings.length > 1 ? `${building}, ${level.name}` : level.name });
  const levels = world.site.floors.flatMap((level) => (level.building || !buildings.length ? [{ ...level }] : buildings.map((b) => inBuilding(level, b))));
  for (const [building, floor] of world.levels) {
    if (!levels.some((level) => isOn(level, building, floor))) levels.push({ building, floor, rooms: [] });
  }
  if (!levels.length) levels.push({ building: "", floor: "", rooms: [] });
  for (const level of levels) {
    level.places = world.places.filter(([building, , , floor]) => isOn(level, building, floor || level.floor)).map((place) => place.slice(1, 3));
  }
  return levels;
}

/** Fills a <select>, which stays on the floor with that key if there is one. */
export function listLevels(select, levels, chosen = select.value) {
  select.replaceChildren(...levels.map((level) => new Option(title(level), key(level))));
  select.selectedIndex = Math.max(levels.findIndex((level) => key(level) === chosen), 0);
}

/** Such as "Ward 3, 2nd floor". */
export function placeOf(fix, levels) {
  if (fix.status !== "ok") return "Unknown";
  const level = levels.find((each) => isOn(each, fix.building, fix.floor)) ?? fix;
  return [fix.room, (fix.floor !== null || !fix.room) && title(level)].filter(Boolean).join(", ");
}
